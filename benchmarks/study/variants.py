"""Methods that only the study runs: SHOT with the head's refit, and other forms of the conditional MMD."""

import torch
import torch.nn.functional as F

from audoformer.core.head import fit_head
from audoformer.methods.audoformer import AudoFormerMethod
from audoformer.methods.shared.banks import as_bank_rows
from audoformer.methods.shot import Shot
from audoformer.model.head_update import absorb, reachable_logits, through_head
from audoformer_kernels import cmk_mmd


class ShotWithRefit(Shot):
    """The head is fitted to SHOT's labels whenever the default fits it to its own."""

    def refresh(self, epoch, observe):
        super().refresh(epoch, observe)
        banks = self.banks
        targets = F.one_hot(self.labels, banks.logits.shape[1]).float()
        head = fit_head(banks.embeddings, banks.logits, targets, reachable_logits(self.model))
        absorb(self.model, head, banks.embeddings)
        self.banks = as_bank_rows(through_head(self.model, banks))
        return {}

    def finish(self, observe):
        outputs = observe()
        self.refresh(0, lambda: outputs)
        return through_head(self.model, outputs)


class WholeBanks(AudoFormerMethod):
    """All hard rows against all easy ones, with soft classes. The batch's rows carry the gradient."""

    def _alignment(self, step, features, hard_labels):
        rows = self.banks.features.index_copy(0, step.indices, F.normalize(features))
        probs, easy = self.labelling["targets"], self.easy[:, None]
        # Only a batch's share of the rows is live, which would shrink the gradient by as much.
        return len(rows) / len(features) * cmk_mmd(rows, probs * ~easy, rows, probs * easy)


class Balanced(AudoFormerMethod):
    """The paper's term, scaled so that its gradient at f is `beta` times that of the other two."""

    def losses(self, step):
        outputs = step.forward()
        terms = super().losses(step._replace(forward=lambda: outputs))
        aligning = self.settings.beta * terms["cmk"] * (1 - self.anchor.get("weight", 0))
        others = terms["loss"] - aligning
        theirs, own = (
            torch.autograd.grad(term, outputs.features, retain_graph=True)[0].norm()
            for term in (others, terms["cmk"])
        )
        return terms | {"loss": others + aligning * theirs / own.clamp(min=1e-8)}


class Contrastive(AudoFormerMethod):
    """Every row towards its class's easy rows, and away from another class's (Kang et al., 2019)."""

    def _alignment(self, step, features, hard_labels):
        rows, labels, classes = F.normalize(features), self.labels[step.indices], len(self.model.classes)
        easy, easy_labels = self.banks.features[self.easy_rows], self.labels[self.easy_rows]
        others = (easy_labels + int(self.draws(step).integers(1, classes))) % classes
        return cmk_mmd(rows, labels, easy, easy_labels) - cmk_mmd(rows, labels, easy, others)
