"""Every setting, once: the flags, the config file's keys and the Python keywords all come from here."""

import difflib
import math
import operator
import re
from collections.abc import Mapping
from dataclasses import Field, dataclass, field, fields
from types import NoneType
from typing import Any, Literal, get_args

from audoformer.errors import InputError

Job = Literal["source", "adapt", "predict", "monitor", "open"]

PROMPT = "a photo of a {}."
_SOURCE: tuple[Job, ...] = ("source",)
_ADAPT: tuple[Job, ...] = ("adapt",)
_TRAINING: tuple[Job, ...] = ("source", "adapt")
_ALL: tuple[Job, ...] = ("source", "adapt", "predict", "monitor")
_OPENING: tuple[Job, ...] = ("source", "adapt", "predict", "open")
_BOUNDS = {"at least": operator.ge, "above": operator.gt, "below": operator.lt, "at most": operator.le}


def _setting(default: Any, group: str, jobs: tuple[Job, ...], text: str, **rules: Any) -> Any:
    return field(default=default, metadata={"group": group, "jobs": jobs, "help": text, **rules})


@dataclass(frozen=True)
class Settings:
    """The resolved settings of one job. The defaults are the `default` preset."""

    backbone: str = _setting(
        "google/vit-base-patch16-224",
        "Model",
        _OPENING,
        "A timm or Hugging Face name, torchvision/NAME, a model's folder or a run. "
        "Beside a --model that is a state dict, its architecture.",
    )
    image_size: int = _setting(
        224,
        "Model",
        _OPENING,
        "Side of the model's input in pixels; a ViT's patch size must divide it.",
        at_least=1,
        at_most=2048,
    )
    resize: str | None = _setting(
        None,
        "Model",
        _OPENING,
        "Crop each picture's centre, keeping its proportions, or squash the whole picture.",
        unset="the model's",
        choices=("crop", "squash"),
    )
    mean: str | None = _setting(
        None,
        "Model",
        _OPENING,
        "The mean that pixels from 0 to 1 are normalised by, if the model's files lack it or are wrong.",
        unset="the model's",
        metavar="R,G,B",
    )
    std: str | None = _setting(
        None,
        "Model",
        _OPENING,
        "Their standard deviation, likewise.",
        unset="the model's",
        metavar="R,G,B",
    )
    train_blocks: int | None = _setting(
        None,
        "Model",
        _TRAINING,
        "Train only the last N blocks (stages, in a convolutional network), which is far quicker, or `all`.",
        at_least=0,
        unset="all",
        metavar="N|all",
    )
    classes: str | None = _setting(
        None,
        "Model",
        ("adapt", "predict", "open"),
        "A file that narrows the model's classes, and can rename and merge them. "
        "For a vision-language model, the names to tell apart.",
        unset="all of them",
        metavar="FILE",
    )
    attention_decay: float = _setting(
        0.99,
        "Model",
        _TRAINING,
        "Decay of the moving average over the blocks' attention, which the ADM reads.",
        at_least=0,
        below=1,
    )

    guide: str | None = _setting(
        None,
        "Evidence",
        _ADAPT,
        "A second model: one that reads class names, such as google/siglip-base-patch16-224, "
        "or a plain encoder.",
        unset="none",
        metavar="NAME",
    )
    prompt: str | None = _setting(
        None,
        "Evidence",
        ("adapt", "predict", "open"),
        "What a vision-language model or guide is asked, with {} for the class's name.",
        unset=PROMPT,
        metavar="TEXT",
    )
    labels: str | None = _setting(
        None,
        "Evidence",
        _ADAPT,
        "True labels for a few images, to train on. They are left out of the accuracy.",
        unset="none",
        metavar="DATA",
    )
    with_guide: bool = _setting(
        False,
        "Evidence",
        ("predict",),
        "Ask the run's guide too, and give the answer of both models together.",
    )
    unknown: bool = _setting(
        False, "Evidence", _ADAPT, "Some images may be of no class: find them, and give them no label."
    )

    preset: str = _setting(
        "default",
        "Training",
        _TRAINING,
        "Our defaults, or the recipe of the paper.",
        choices=("default", "paper"),
    )
    epochs: int = _setting(
        0,
        "Training",
        _ADAPT,
        "Passes that fine-tune on the target images; 0 fits only the head. "
        "Left out, the run may repair the features within a budget. It then trains for 4 where a guide knows "
        "more than the head can learn, and for 2 with another method, a rate or a loss's weight.",
        at_least=0,
    )
    source_epochs: int = _setting(2, "Training", _SOURCE, "Passes over the source images.", at_least=1)
    batch_size: int = _setting(
        64, "Training", _ALL, "Images in a step, over all processes together.", at_least=1
    )
    seed: int = _setting(0, "Training", _TRAINING, "Seed of every random choice.", at_least=0, below=2**63)
    flip: bool = _setting(
        True,
        "Training",
        _TRAINING,
        "Mirror images at random in training. Left out, an adaptation does so only if that leaves the "
        "model's predictions alone. For a source stage on digits or text, turn it off.",
    )
    lr: float | None = _setting(
        None,
        "Training",
        _TRAINING,
        "SGD's rate for the new layers. Given, it is used as told, and the result is kept unchecked. "
        "Left out, it is 0.01, and the default method and the source stage find the backbone's by trial.",
        above=0,
        unset="found",
    )
    backbone_lr_scale: float = _setting(
        0.1, "Training", _TRAINING, "The backbone's share of that rate.", at_least=0
    )
    momentum: float = _setting(0.9, "Training", _TRAINING, "Nesterov momentum.", above=0, below=1)
    weight_decay: float = _setting(1e-3, "Training", _TRAINING, "Weight decay.", at_least=0)
    skip_bad: bool = _setting(
        False, "Training", _ALL, "Leave out unreadable images, and list them, instead of stopping."
    )
    label_column: str | None = _setting(
        None,
        "Training",
        (*_TRAINING, "predict"),
        "The column of a table that holds the class: its heading, else its number from 1; or `none`.",
        unset="the usual one",
    )
    tensorboard: bool = _setting(False, "Training", _TRAINING, "Also log to RUN/tensorboard.")

    method: str = _setting(
        "audoformer",
        "Method",
        _TRAINING,
        "audoformer, adabn, im, shot, shot++, gsfda, aad, nrc, tent, or module:Class for one of your own. "
        "Only gsfda changes the source stage.",
    )
    adm: bool | None = _setting(
        None, "Method", _SOURCE, "Train the auxiliary domain module (ADM).", unset="for a ViT"
    )
    label_smoothing: float = _setting(
        0.1, "Method", _SOURCE, "Label smoothing in the source stage.", at_least=0, below=1
    )
    holdout: float = _setting(
        0.1,
        "Method",
        _SOURCE,
        "Share of each source class kept back to choose the checkpoint.",
        at_least=0,
        below=1,
    )
    source_refit: bool = _setting(
        True, "Method", _SOURCE, "After each epoch, fit the head afresh to the images' embeddings."
    )
    class_shares: str = _setting(
        "auto",
        "Method",
        _ADAPT,
        "The target's class shares: equal, a file that states them, or auto to find out.",
        metavar="auto|equal|FILE",
    )
    pseudo_labels: str = _setting(
        "graph",
        "Method",
        _ADAPT,
        "Label by the neighbour graph, or by the paper's centroids and vote.",
        choices=("graph", "centroids"),
    )
    refit: bool = _setting(True, "Method", _ADAPT, "Fit the head to the pseudo-labels.")
    adm_loss: bool = _setting(
        False, "Method", _ADAPT, "Run the ADM in every step, and apply the pseudo-label loss to it too."
    )
    distil_epochs: int = _setting(
        2,
        "Method",
        _ADAPT,
        "Passes that distil an ADM, where a setting needs one and the model has none.",
        at_least=1,
    )
    alpha: float = _setting(0.3, "Method", _ADAPT, "Weight of the pseudo-label loss.", at_least=0)
    beta: float = _setting(0.0, "Method", _ADAPT, "Weight of the conditional MMD.", at_least=0)
    centroid_momentum: float = _setting(
        0.0, "Method", _ADAPT, "Share of the previous centroids kept at a refresh.", at_least=0, below=1
    )
    neighbours: int | None = _setting(
        None,
        "Method",
        _ADAPT,
        "Nearest images that an image consults.",
        at_least=1,
        at_most=2048,
        unset="the method's",
    )
    temperature: float = _setting(0.07, "Method", _ADAPT, "Temperature of the centroids' vote.", above=0)
    easy_samples: int = _setting(
        512, "Method", _ADAPT, "Easy features drawn from the bank for each step's MMD.", at_least=1
    )

    device: str = _setting(
        "auto", "Speed", _ALL, "cpu, cuda, cuda:N or mps (untested); auto takes a CUDA GPU if it can."
    )
    precision: str = _setting(
        "auto",
        "Speed",
        _ALL,
        "Precision of the backbone; auto goes by the hardware. int8 is for what is frozen, on a CPU.",
        choices=("auto", "fp32", "bf16", "fp16", "int8"),
    )
    compile: bool | None = _setting(None, "Speed", _TRAINING, "Use torch.compile.", unset="on long GPU runs")
    loader: str = _setting(
        "auto", "Speed", _ALL, "How images reach the device.", choices=("auto", "torch", "dali", "memory")
    )
    knn: str = _setting(
        "auto", "Speed", _ADAPT, "Back end of the neighbour search.", choices=("auto", "torch", "faiss")
    )
    cached_views: int = _setting(
        1,
        "Speed",
        _TRAINING,
        "With --train-blocks, run the frozen blocks once on this many fixed views of each image; "
        "0 draws a new view every epoch.",
        at_least=0,
    )
    live_banks: bool = _setting(
        True, "Speed", _ADAPT, "Relabel from features saved during training, not from a pass of their own."
    )
    cache_gib: float | None = _setting(
        None,
        "Speed",
        _TRAINING,
        "Memory for decoded images and cached views; the rest is streamed.",
        at_least=0,
        unset="a third of the device's",
    )
    cache_dir: str | None = _setting(
        None,
        "Speed",
        _TRAINING,
        "Where embeddings are cached by image content; `off` keeps none. "
        "If given, it keeps cached views too.",
        unset="~/.cache/audoformer",
        metavar="DIR|off",
    )
    grad_checkpoint: bool = _setting(
        False, "Speed", _TRAINING, "Recompute activations in the backward pass, to fit a small card."
    )
    reference: bool = _setting(False, "Speed", _ALL, "Plain eager fp32 PyTorch everywhere, with no caching.")

    own: Mapping[str, Any] = field(default_factory=dict, hash=False)
    """The values of the settings that the method declares."""
    is_automatic: bool = False
    """Whether the user left it to the run how far to go. Then `epochs` is only the most that it may take."""
    repairs: bool = False
    """Whether the run may repair the features before it fits the head."""
    trains_on_a_sample: bool = False
    """Whether fine-tuning sees only the sample that the labelling ran on, which bounds its time."""
    checks_flip: bool = False
    """Whether an adaptation asks the model before it mirrors images."""


SETTINGS: dict[str, Field[Any]] = {setting.name: setting for setting in fields(Settings) if setting.metadata}


def flag(name: str) -> str:
    return "--" + name.replace("_", "-")


def described(name: str) -> str:
    rules = SETTINGS[name].metadata
    return str(rules["help"]) + (f" One of: {', '.join(rules['choices'])}." if "choices" in rules else "")


def shown(name: str, value: Any) -> str:
    return str(SETTINGS[name].metadata["unset"] if value is None else value)


def value_type(name: str) -> type:
    """The type of a setting when it is set."""
    declared: Any = SETTINGS[name].type
    return next(kind for kind in get_args(declared) or (declared,) if kind is not NoneType)


def names_for(*jobs: Job) -> list[str]:
    return [name for name, setting in SETTINGS.items() if set(jobs) & set(setting.metadata["jobs"])]


def checked(name: str, value: Any, own: Mapping[str, Any] | None = None) -> Any:
    """`value` in the setting's type, if the setting can take it. `own` has the defaults of methods' own."""
    if own and name in own:
        return _converted(name, value, type(own[name]))
    if name not in SETTINGS:
        close = difflib.get_close_matches(name, [*SETTINGS, *(own or ())], n=1)
        raise InputError(f"There is no setting '{name}'." + (f" Did you mean '{close[0]}'?" if close else ""))
    rules = SETTINGS[name].metadata
    if (value is None and "unset" in rules) or (name, value) == ("train_blocks", "all"):
        return None
    if name == "labels" and isinstance(value, list) and len(value) == 1:
        (value,) = value
    if name == "cache_dir" and str(value).lower() in ("off", "none", "false"):  # YAML reads `off` as false
        return "off"
    if name in ("mean", "std"):
        return _channel_values(name, value)
    value = _converted(name, value, value_type(name))
    if name == "prompt" and value.count("{}") != 1:
        raise InputError(f"--prompt needs one {{}} where the class's name goes, as in '{PROMPT}'")
    if "choices" in rules or name == "device" or (name == "method" and ":" not in value):
        value = value.lower()
    if "choices" in rules and value not in rules["choices"]:
        raise InputError(f"{flag(name)} must be one of {', '.join(rules['choices'])}, not '{value}'.")
    for words, holds in _BOUNDS.items():
        bound = rules.get(words.replace(" ", "_"))
        if bound is not None and not holds(value, bound):
            raise InputError(f"{flag(name)} must be {words} {bound}, not {value}.")
    return value


def numbers(text: str | None) -> tuple[float, ...] | None:
    """The values of `mean` or `std`."""
    return None if text is None else tuple(map(float, text.split(",")))


def _channel_values(name: str, value: Any) -> str:
    """One or three numbers, as text with commas, which is how they are stored."""
    value = value.tolist() if hasattr(value, "tolist") else value
    try:
        values = [float(part) for part in re.split(r"[,;\s]+", str(value).strip("[](), "))]
    except ValueError:
        values = []
    if len(values) not in (1, 3) or not all(math.isfinite(v) and (v > 0 or name == "mean") for v in values):
        kind = "positive " * (name == "std")
        raise InputError(
            f"{flag(name)} must be one or three {kind}numbers, such as 0.5,0.5,0.5; not {value!r}."
        )
    if name == "mean" and max(values) > 1:
        raise InputError(f"--mean and --std are for pixels from 0 to 1. Divide {value} by 255.")
    return ",".join(map(str, values))


def _converted(name: str, value: Any, kind: type) -> Any:
    try:
        if (
            isinstance(value, bool) != (kind is bool)
            or isinstance(value, list | dict | None)
            or callable(value)
        ):
            raise TypeError
        # Through text, because YAML reads 1e-3 as a string and int() would cut 2.5 to 2.
        converted = value if kind is bool else kind(str(value))
        if kind is float and not math.isfinite(converted):
            raise ValueError
    except (TypeError, ValueError):
        wanted = {bool: "true or false", int: "a whole number", float: "a number", str: "text"}[kind]
        got = f"a {type(value).__name__}" if callable(value) else repr(value)
        raise InputError(f"{flag(name)} must be {wanted}, not {got}.") from None
    return converted
