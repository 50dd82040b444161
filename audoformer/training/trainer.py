"""The one trainer, for the source stage and for every adaptation method."""

import math
import time
from collections.abc import Callable, Iterator, Mapping, Sequence
from datetime import timedelta
from typing import Any, NamedTuple

import torch
from torch import Tensor

from audoformer.core.outputs import Outputs
from audoformer.data.sampling import Stream, even_batches, training_batches
from audoformer.data.transfer import to_device
from audoformer.errors import TrainingError, first_line
from audoformer.models.fingerprint import in_eval_mode
from audoformer.models.network import AdmUse, AudoFormer
from audoformer.reporting import Reporter
from audoformer.runtime import hardware
from audoformer.runtime.processes import Processes
from audoformer.runtime.signals import HeldSignals
from audoformer.settings import Settings
from audoformer.training import method_calls
from audoformer.training.checkpoints import Checkpoints, Trigger, flattened, nested
from audoformer.training.compiling import CompiledEncoder
from audoformer.training.feeds import PixelFeed
from audoformer.training.forward import SharedForward, average_statistics, with_shared_gradients
from audoformer.training.meter import Meter
from audoformer.training.method_state import MethodState
from audoformer.training.methods.banks import as_bank_rows, write_rows
from audoformer.training.methods.base import Adaptation, Method, Step
from audoformer.training.optimiser import Optimiser

# Reading a loss makes the host wait for the device, so it is done only this often and at an epoch's end.
_STEPS_BETWEEN_LOGS = 50

STOP = "stopped"
"""If the figures of a validation have this key, training ends."""
Validate = Callable[[int], dict[str, Any]]
"""Called before each epoch with its number. It returns figures for the log."""


class Batch(NamedTuple):
    indices: Tensor
    """The images of the whole batch, on the device."""
    inputs: Tensor
    """The model's inputs for this process's share of them."""
    real: Tensor | None
    """Which of those inputs are not padding. It is None where batches are never padded."""


class Trainer:
    """Trains `model` in place, towards what `method` asks for.

    Args:
        train_indices: the images to train on.
        eval_indices: the images whose outputs are kept as `before`, and which fill an adaptation's bank.
        first_move: the share of their spread by which the first step should move the embeddings. The
            backbone's learning rate is found from it. With None, `settings.lr` is used.
        log: called with each line of the log.
    """

    before: Outputs
    """The outputs for `eval_indices` from before training."""

    def __init__(
        self,
        model: AudoFormer,
        method: Method,
        feed: PixelFeed,
        settings: Settings,
        processes: Processes,
        reporter: Reporter,
        *,
        epochs: int,
        train_indices: Tensor,
        eval_indices: Tensor,
        adm_use: AdmUse = "never",
        first_move: float | None = None,
        log: Callable[[dict[str, Any]], None] | None = None,
    ) -> None:
        self.model = model
        self.method = method
        self.feed = feed
        self.settings = settings
        self.processes = processes
        self.reporter = reporter
        self.epochs = epochs
        self.train_indices = train_indices
        self.eval_indices = eval_indices
        self.steps_per_epoch = len(self._epoch_batches(0))
        self.total_steps = epochs * self.steps_per_epoch
        self.stopped_early = False
        self.bank: Outputs | None = None
        """For an adaptation: every image's latest outputs."""
        self.validate: Validate | None = None
        self.describe_bank: Callable[[Outputs], dict[str, Any]] | None = None
        """Gives more figures for the log, before each epoch of an adaptation."""
        self._log = log or (lambda _: None)

        device = processes.device
        self.precision = hardware.choose_precision(settings.precision, device)
        self._choose_what_trains(adm_use)
        self._layers_in_train_mode = method_calls.start(method, model, settings, device)
        own_parameters = method_calls.own_parameters(method)
        self._method_state = MethodState(method)
        self.optimiser = Optimiser(
            model, own_parameters, settings, self.total_steps, first_move, device, self.precision
        )

        compiled = self._compiled_encoder()
        self.is_compiled = compiled is not None
        self._replays_cuda_graphs = self.is_compiled and device.type == "cuda"
        # A fixed number of rows spares a recompile for a short batch, and lets processes gather evenly.
        self._pads_batches = self.is_compiled or processes.size > 1
        self._forward = SharedForward(model, processes, self.precision, feed.gives_state, compiled)
        self._training_forward: torch.nn.Module | None = None

    def run(self, checkpoints: Checkpoints | None = None, first_outputs: Outputs | None = None) -> None:
        """Train to the end, from the start or from the checkpoint that is to be resumed.

        `first_outputs` spare the first pass, where the outputs for `eval_indices` are known already.
        """
        resumed = checkpoints.state_to_resume() if checkpoints else None
        if resumed is None:
            self.start(first_outputs)
            self._offer_checkpoint(checkpoints, Trigger.NOW)
        else:
            self.restore(resumed)
        with self.reporter.counting("Training", self.total_steps, self.optimiser.steps) as advance:
            while self.optimiser.steps < self.total_steps and not self.stopped_early:
                steps = self.epoch(self.optimiser.steps // self.steps_per_epoch)
                # Ctrl-C and SIGTERM wait until the step in hand is saved.
                with HeldSignals() as signals:
                    for _ in steps:
                        advance()
                        # If any process got a signal, all must stop after the same step.
                        signal_number = -self.processes.minimum(-signals.received)
                        if signal_number:
                            signals.received = signal_number
                            self._offer_checkpoint(checkpoints, Trigger.NOW)
                            break
                        ends_epoch = self.optimiser.steps % self.steps_per_epoch == 0
                        self._offer_checkpoint(checkpoints, Trigger.EPOCH if ends_epoch else Trigger.STEP)

    def start(self, first_outputs: Outputs | None = None) -> None:
        """One pass gives both the outputs from before training and the first epoch's bank."""
        self.before = first_outputs or self.observe(self.eval_indices)
        self._refresh(0)

    def epoch(self, epoch: int) -> Iterator[None]:
        """Refresh the labels, unless the epoch is under way, and return an iterator that takes its steps."""
        steps_done = self.optimiser.steps % self.steps_per_epoch
        if epoch > 0 and steps_done == 0:
            self._refresh(epoch)
        if self.stopped_early:
            return iter(())
        return self._steps(epoch, steps_done)

    def step(self, batch: Batch) -> dict[str, Tensor]:
        """One step of the optimiser. Returns the loss and its terms."""
        for layer in self._layers_in_train_mode:
            layer.training = True
        terms, logits = self._losses(batch)
        loss = terms["loss"]
        has_gradient = loss.requires_grad
        if logits is not None and self.processes.size > 1:
            # Processes wait for a gradient of every weight, even where the loss reads only the embeddings.
            loss = loss + 0 * logits.sum()
        if has_gradient:
            self.optimiser.step(loss, lambda: self._forward.embeddings(batch.inputs, len(batch.indices)))
        else:
            self._warn_of_lost_gradient(logits)
            self.optimiser.skip(loss)
        for layer in self._layers_in_train_mode:
            layer.training = False
        average_statistics(self._layers_in_train_mode, self.processes)
        return terms

    def batches(self, batches: Sequence[Tensor], epoch: int | None, skip: int = 0) -> Iterator[Batch]:
        """The inputs for batches of indices: augmented for an `epoch`, or centred with None."""
        device = self.processes.device
        rows = math.ceil(max(map(len, batches)) / self.processes.size)
        batches = batches[skip:]
        shares: list[tuple[Tensor, Tensor | None]] = [
            self.processes.share(indices, rows) if self._pads_batches else (indices, None)
            for indices in batches
        ]
        all_inputs = self.feed.inputs([own for own, _ in shares], epoch)
        for indices, (_, real), inputs in zip(batches, shares, all_inputs, strict=True):
            if self._replays_cuda_graphs:
                torch.compiler.cudagraph_mark_step_begin()
            yield Batch(to_device(indices, device), inputs, None if real is None else to_device(real, device))

    @torch.no_grad()
    def observe(self, indices: Tensor) -> Outputs:
        """The outputs for these images, in eval mode and without augmentation."""
        with in_eval_mode(self.model):
            if not len(indices):
                nothing = torch.empty(0, self.model.backbone.embedding_width, device=self.processes.device)
                return Outputs(*self.model.classify(nothing), None, None, nothing)
            batches = even_batches(indices, self.processes.pass_size(self.settings.batch_size))
            columns: dict[str, Tensor] = {}
            start = 0
            for batch in self.reporter.track(self.batches(batches, None), "Classifying", len(batches)):
                outputs: Outputs = self._forward(batch.inputs, None, len(batch.indices))
                for name, rows in outputs.present().items():
                    if name not in columns:
                        columns[name] = rows.new_empty(len(indices), rows.shape[1])
                    columns[name][start : start + len(rows)] = rows
                start += len(batch.indices)
        if not all(column.isfinite().all() for column in columns.values()):
            raise self._diverged("model's output")
        return outputs._replace(**columns)

    def state(self) -> dict[str, Tensor]:
        """All that the remaining steps depend on. Batches, crops and random draws follow from the step."""
        weights = self.model.changing_state()
        if not torch.stack([tensor.isfinite().all() for tensor in weights.values()]).all():
            raise self._diverged("model")
        return flattened(
            {
                "model": weights,
                "optimiser": self.optimiser.state(),
                "before": self.before,
                "bank": self.bank,
                "method": self._method_state.saved(),
            }
        )

    def restore(self, state: Mapping[str, Tensor]) -> None:
        parts = nested(state, self.processes.device)
        self.model.load_state_dict(parts["model"], strict=False)
        self.optimiser.restore(parts["optimiser"])
        self.before = parts["before"]
        self.bank = parts.get("bank")
        self._method_state.restore(parts["method"])

    def _choose_what_trains(self, adm_use: AdmUse) -> None:
        """The blocks that --train-blocks names and the layers after them, but no adaptation's classifier."""
        model = self.model
        model.train().requires_grad_(True)
        model.backbone.train_last(self.settings.train_blocks)
        model.adm_use = adm_use
        if isinstance(self.method, Adaptation):
            for module in (model.classifier, model.adm, model.masks):
                if module is not None:
                    module.eval().requires_grad_(False)

    def _compiled_encoder(self) -> CompiledEncoder | None:
        images_seen = len(self.train_indices) * self.epochs / self.processes.size
        flops = images_seen * self.model.backbone.training_flops()
        if flops == 0 or not hardware.should_compile(self.settings, self.processes.device, flops):
            return None

        def on_failure(error: Exception) -> None:
            cause = first_line(error)
            if self.settings.compile:
                raise TrainingError(f"torch.compile failed ({cause}). Use --no-compile.") from error
            self.reporter.warn(f"Going on without torch.compile, which failed ({cause}).")
            self.is_compiled = False

        return CompiledEncoder(self.model, self.processes, self.precision, on_failure)

    def _epoch_batches(self, epoch: int) -> list[Tensor]:
        return training_batches(self.train_indices, self.settings.batch_size, self.settings.seed, epoch)

    def _steps(self, epoch: int, steps_done: int) -> Iterator[None]:
        started = time.perf_counter()
        meter = Meter(self.processes.device)
        batches = self.batches(self._epoch_batches(epoch), epoch, skip=steps_done)
        for number, batch in enumerate(meter.timing(batches), steps_done + 1):
            meter.add(self.step(batch), len(batch.indices))
            if number % _STEPS_BETWEEN_LOGS == 0 or number == self.steps_per_epoch:
                figures = meter.read()
                if not math.isfinite(figures["loss"]):
                    raise self._diverged("loss")
                position = {"event": "step", "epoch": epoch, "step": self.optimiser.steps}
                self._log(position | self.optimiser.rates | figures)
            yield
        seconds_a_step = (time.perf_counter() - started) / (self.steps_per_epoch - steps_done)
        left = timedelta(seconds=round(seconds_a_step * (self.total_steps - self.optimiser.steps)))
        self.reporter.say(
            f"  epoch {epoch + 1}/{self.epochs}: loss {figures['loss']:.3f}, "
            f"{figures['images_per_second']:,.0f} images/s, {figures['data_wait']:.0%} waiting for data, "
            f"{left} left"
        )

    def _losses(self, batch: Batch) -> tuple[dict[str, Tensor], Tensor | None]:
        """The method's loss terms, and the last logits with a gradient that it asked for."""
        count = len(batch.indices)
        last_logits: Tensor | None = None
        bank_is_written = False

        def forward(images: Tensor | None = None) -> Outputs:
            nonlocal last_logits, bank_is_written
            if self._training_forward is None:
                self._training_forward = with_shared_gradients(self._forward)
            inputs = batch.inputs if images is None else self._own_share(images, batch)
            outputs: Outputs = self._training_forward(inputs, batch.real, count)
            # Only once, because autograd may have saved the bank by the time of a second call.
            if images is None and self.bank is not None and not bank_is_written:
                write_rows(self.bank, batch.indices, outputs)
                bank_is_written = True
            if outputs.logits.requires_grad:
                last_logits = outputs.logits
            return outputs

        def pixels() -> Tensor:
            method_calls.require_pixels(self.method, "step.pixels()")
            return self.processes.gather(batch.inputs)[:count]

        number = self.optimiser.steps
        step = Step(forward, pixels, batch.indices, self.bank, number, number / self.total_steps)  # type: ignore[arg-type]
        with method_calls.seeded(self.settings.seed, Stream.STEP, number, self.processes.device):
            terms = method_calls.losses(self.method, step)
        return terms, last_logits

    def _own_share(self, images: Tensor, batch: Batch) -> Tensor:
        """This process's rows of the images that a method made for the whole batch."""
        method_calls.require_pixels(self.method, "step.forward(images)")
        if len(images) != len(batch.indices):
            raise method_calls.mistake(
                self.method, f"gave step.forward {len(images)} images for a batch of {len(batch.indices)}"
            )
        own, _ = self.processes.share(torch.arange(len(images)), len(batch.inputs))
        return images[to_device(own, self.processes.device)].contiguous()

    def _warn_of_lost_gradient(self, logits: Tensor | None) -> None:
        """A method that means to take no gradient freezes the model, or runs it under `no_grad`."""
        if logits is not None:
            name = type(self.method).__name__
            self.reporter.warn(f"The method {name} gave a loss with no gradient, which trains no weight.")

    def _refresh(self, epoch: int) -> None:
        """Before an epoch: validate, bring the bank up to date, and let the method renew its labels."""
        figures = self.validate(epoch) if self.validate else {}
        self.stopped_early = any(self.processes.collect(STOP in figures))
        if isinstance(self.method, Adaptation):
            if self.bank is None:
                self.bank = as_bank_rows(self.before)
            elif self.method.needs_pixels or not self.settings.live_banks:
                # A method that makes images of its own may never have run a batch as it is.
                self.bank = as_bank_rows(self.observe(self.eval_indices))
            if self.describe_bank:
                figures |= self.describe_bank(self.bank)
            with method_calls.seeded(self.settings.seed, Stream.METHOD, 2 + epoch, self.processes.device):
                figures |= method_calls.refresh(self.method, epoch, self.bank)
        if figures:
            self._log({"event": "refresh", "epoch": epoch, "step": self.optimiser.steps, **figures})

    def _offer_checkpoint(self, checkpoints: Checkpoints | None, trigger: Trigger) -> None:
        if checkpoints and checkpoints.is_due(trigger):
            checkpoints.save(self.state, self.optimiser.steps)

    def _diverged(self, what: str) -> TrainingError:
        return TrainingError(
            f"The {what} is not finite at step {self.optimiser.steps}, so no model was saved, and the last "
            "good checkpoint stays. Try a lower --lr or --precision fp32, with --overwrite."
        )
