import torch
import torch.nn.functional as F

from audoformer.core.outputs import Outputs
from audoformer.settings import Settings
from audoformer.training.methods.source import SourceTraining
from tests.support import started, tiny_model


def test_the_latest_of_the_best_epochs_is_kept(backbone):
    model, labels = tiny_model(backbone), torch.arange(30) % 3
    method = started(SourceTraining(model, Settings(), labels), model, source_refit=False)

    def after_epoch(number, right):
        model.classifier.bias.data.fill_(number)
        model.neck[1].running_mean.fill_(number)
        logits = F.one_hot((labels[method.held_out] + (torch.arange(3) >= right)) % 3, 3).float()
        return lambda _: Outputs(None, logits, None, logits, None)

    for number, right in ((1, 1), (2, 3), (3, 3)):
        method.validate(after_epoch(number, right))
    outputs = method.finish(after_epoch(4, 2))
    assert model.classifier.bias[0] == model.neck[1].running_mean[0] == 3
    assert outputs.logits.argmax(dim=1).tolist() == labels[method.held_out].tolist()
