"""A method of one's own: train on the confident guesses of a running average of each image's predictions.

From this folder: audoformer-train adapt --method confident_teacher:ConfidentTeacher --threshold 0.8 ...
"""

import torch.nn.functional as F

import audoformer


class ConfidentTeacher(audoformer.Adaptation):
    name = "confident-teacher"
    title = "Confident teacher"
    own_settings = {"threshold": 0.6, "decay": 0.7}

    def refresh(self, epoch, bank):
        if epoch == 0:
            self.teacher = bank.logits.softmax(dim=1)  # a row for each image; checkpoints keep it

    def losses(self, step):
        logits = step.forward().logits
        probs = logits.softmax(dim=1)
        teacher = probs.detach().lerp(self.teacher[step.indices], self.settings.decay)
        self.teacher[step.indices] = teacher
        confidence, guesses = teacher.max(dim=1)
        trusted = (confidence >= self.settings.threshold).float()
        fit = (F.cross_entropy(logits, guesses, reduction="none") * trusted).mean()
        shares = probs.mean(dim=0)
        balance = (shares * shares.clamp(min=1e-8).log()).sum()
        return {"loss": fit + balance, "fit": fit, "trusted": trusted.mean()}
