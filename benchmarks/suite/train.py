"""Trains the core's two networks. docs/learnt-core.md describes the stages.

    python -m benchmarks.suite.train TASKS DATA FASHION_MNIST WORK [--recipe short] [--folds-only]

It writes WORK/folds/fold-N.safetensors, each trained without one fold's data sets, and
WORK/weights.safetensors, trained on them all. Run again, it repeats only the stages that are unfinished,
or whose code, settings or inputs have changed.
"""

import argparse
import shutil
from pathlib import Path
from typing import NamedTuple

from huggingface_hub import hf_hub_download

from benchmarks.suite.training import encode, episodes, judge, labelling
from benchmarks.suite.training.stages import Stages


class Recipe(NamedTuple):
    images_per_domain: int
    altered_looks: int
    """How many corrupted copies of each domain are encoded."""
    episode_share: float
    """The share of each of the `EPISODE_SETS` that is drawn."""
    labelling_steps: tuple[int, int, int]
    """For each of the `PHASES`."""
    judge_steps: int


RECIPES = {
    "full": Recipe(620, 2, episode_share=1.0, labelling_steps=(4200, 2000, 6500), judge_steps=20_000),
    "short": Recipe(400, 1, episode_share=1 / 3, labelling_steps=(1400, 667, 1000), judge_steps=6667),
    # This one only shows that the command runs.
    "tiny": Recipe(60, 1, episode_share=0.002, labelling_steps=(2, 2, 2), judge_steps=40),
}

FOLDS = (("office", "aerial"), ("pacs", "grocery"), ("waste", "shapes", "imagenet", "fashion"))
IMAGE_FOLDERS = {"office": "office31", "pacs": "pacs", "waste": "waste", "aerial": "aerial"}
"""The data sets whose images are encoded, and their folders in DATA."""
FASHION_PARTS = 3
ENCODERS = {
    "resnet18": "timm/resnet18.a1_in1k",
    "resnet50": "timm/resnet50.a1_in1k",
    "dinov2": "facebook/dinov2-small",
}

EPISODE_SETS = {
    # name: (the kind of episode, how many)
    "general": ("general", 6000),
    "more general": ("general", 5000),
    "suite cuts": ("suite cut", 5000),
    "wrong names": ("wrong names", 2000),
    "collapsed": ("collapsed", 1200),
    "misleading": ("misleading", 6000),
}


class Phase(NamedTuple):
    episode_sets: tuple[str, ...]
    """A set that is named twice is drawn twice as often."""
    harm_weight: float
    learning_rate: float


PHASES = (
    # The labelling network first learns to gain.
    Phase(("general", "more general"), harm_weight=25, learning_rate=0.004),
    # Then it learns not to lose, on harder cuts and at a higher price.
    Phase(("more general", "suite cuts", "wrong names"), harm_weight=45, learning_rate=0.0015),
    # Last, it learns not to trust neighbours that share only a background.
    Phase((*EPISODE_SETS, "misleading"), harm_weight=45, learning_rate=0.002),
)
JUDGE_EPISODE_SETS = ("general", "suite cuts", "wrong names", "collapsed", "misleading")


def train(tasks, data, fashion, work, recipe_name, folds_only=False):
    recipe = RECIPES[recipe_name]
    stages = Stages(work / "stages")
    folds = assign_folds(tasks)
    datasets = sorted(dataset for fold in folds for dataset in fold)

    encoded = encode_images(stages, recipe, data, fashion, download_encoders(work / "encoders"))
    episode_files = draw_episodes(stages, recipe, tasks, encoded)

    # The judge learns from what each fold's labelling network does on the data sets that it has not seen.
    networks = []
    outcomes = []
    for number, held_out in enumerate(folds):
        network = train_labelling(stages, recipe, episode_files, f"fold-{number}", held_out)
        networks.append(network)
        outcomes.append(
            stages.run(
                f"outcomes.fold-{number}",
                judge.write_outcomes,
                network_file=network,
                episode_files=[episode_files[name] for name in JUDGE_EPISODE_SETS],
                datasets=held_out,
                synthetic_part=(number, len(folds)),
            )
        )

    def add_judge(name, network, outcome_files, trained_on):
        return stages.run(
            f"weights.{name}",
            judge.train_and_write_both,
            network_file=network,
            outcome_files=outcome_files,
            steps=recipe.judge_steps,
            provenance={"recipe": recipe_name, "trained_on": trained_on},
        )

    (work / "folds").mkdir(exist_ok=True)
    for number, held_out in enumerate(folds):
        other_outcomes = outcomes[:number] + outcomes[number + 1 :]
        trained_on = [dataset for dataset in datasets if dataset not in held_out]
        weights = add_judge(f"fold-{number}", networks[number], other_outcomes, trained_on)
        shutil.copyfile(weights, work / "folds" / f"fold-{number}.safetensors")
    if not folds_only:
        network = train_labelling(stages, recipe, episode_files, "all", held_out=())
        shutil.copyfile(add_judge("all", network, outcomes, datasets), work / "weights.safetensors")


def assign_folds(tasks):
    """The data sets of each fold. Those that FOLDS does not name are dealt out in turn."""
    present = {file.name.split(".")[0] for file in tasks.glob("*.safetensors")} | {*IMAGE_FOLDERS, "fashion"}
    folds = [[dataset for dataset in fold if dataset in present] for fold in FOLDS]
    for position, dataset in enumerate(sorted(present.difference(*FOLDS))):
        folds[position % len(folds)].append(dataset)
    return folds


def download_encoders(folder):
    """Each encoder's own folder. The hub's cache would not do: other programs add files to it."""
    for name, repository in ENCODERS.items():
        (folder / name).mkdir(parents=True, exist_ok=True)
        for file in ("config.json", "model.safetensors"):
            shutil.copyfile(hf_hub_download(repository, file), folder / name / file)
    return {name: folder / name for name in ENCODERS}


def encode_images(stages, recipe, data, fashion, encoders):
    """The file of each DATASET.DOMAIN.LOOK."""
    domains = []
    for dataset, folder_name in IMAGE_FOLDERS.items():
        for folder in sorted(path for path in (data / folder_name).iterdir() if path.is_dir()):
            domains.append((f"{dataset}.{folder.name}", encode.encode_class_folders, {"folder": folder}))
    for part in range(FASHION_PARTS):
        domains.append(
            (f"fashion.part{part}", encode.encode_fashion_mnist, {"folder": fashion, "part": part})
        )

    next_look = 0
    encoded = {}
    for domain, function, images in domains:
        looks = ["plain"]
        for _ in range(recipe.altered_looks):
            looks.append(encode.ALTERED_LOOKS[next_look % len(encode.ALTERED_LOOKS)])
            next_look += 1
        for look in looks:
            name = f"{domain}.{look}"
            encoded[name] = stages.run(
                f"encoded.{name}",
                function,
                **images,
                count=recipe.images_per_domain,
                look=look,
                encoders=encoders,
            )
    return encoded


def draw_episodes(stages, recipe, tasks, encoded):
    """The file of each set of episodes."""
    return {
        name: stages.run(
            f"episodes.{name.replace(' ', '-')}",
            episodes.write_episodes,
            task_folder=tasks,
            encoded=encoded,
            kind=kind,
            count=round(count * recipe.episode_share),
            seed=name,
        )
        for name, (kind, count) in EPISODE_SETS.items()
    }


def train_labelling(stages, recipe, episode_files, name, held_out):
    """The file of a labelling network that has seen none of the `held_out` data sets."""
    after_phase = []
    for number, phase in enumerate(PHASES):
        after_phase.append(
            stages.run(
                f"labelling.{name}.phase-{number}",
                labelling.train_and_write,
                start_file=after_phase[-1] if after_phase else None,
                episode_files=[episode_files[episode_set] for episode_set in phase.episode_sets],
                held_out=held_out,
                steps=recipe.labelling_steps[number],
                harm_weight=phase.harm_weight,
                learning_rate=phase.learning_rate,
            )
        )
    # Going a quarter of the way back to the last phase's start loses less on unseen data sets (WiSE-FT).
    return stages.run(
        f"labelling.{name}",
        labelling.write_mixture,
        first=after_phase[-1],
        second=after_phase[-2],
        share=0.25,
    )


def main():
    parser = argparse.ArgumentParser(description=__doc__, formatter_class=argparse.RawTextHelpFormatter)
    parser.add_argument("tasks", type=Path, help="the folder of task files")
    parser.add_argument(
        "data", type=Path, help=f"holds {', '.join(IMAGE_FOLDERS.values())}, as DOMAIN/CLASS/*.jpg"
    )
    parser.add_argument("fashion", type=Path, help="holds Fashion-MNIST's t10k-*.gz files")
    parser.add_argument("work", type=Path, help="where the stages and the weights are written")
    parser.add_argument("--recipe", choices=RECIPES, default="full")
    parser.add_argument(
        "--folds-only", action="store_true", help="leave out the networks that see every data set"
    )
    given = parser.parse_args()
    if not any(given.tasks.glob("*.safetensors")):
        parser.error(f"{given.tasks} holds no task files.")
    train(given.tasks, given.data, given.fashion, given.work, given.recipe, given.folds_only)


if __name__ == "__main__":
    main()
