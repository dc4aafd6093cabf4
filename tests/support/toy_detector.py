"""A toy detector with a rule for partial labels, and that rule written by hand."""

import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from torch import nn

from mmext_omni.partial_labels import (
    ClassScores,
    StockLoss,
    register_head,
    register_loss,
)
from tests.support.toy_classes import LETTERS


class SigmoidLoss(nn.Module):
    def forward(self, logits, labels, weight):
        truth = nn.functional.one_hot(labels, 5)[:, :4].float()
        return nn.functional.binary_cross_entropy_with_logits(logits, truth, weight)


class SpotHead(nn.Module):
    """Has two anchors for an image: one on its object, and one on its background."""

    def __init__(self, by_hand):
        super().__init__()
        self.fc, self.loss_cls = nn.Linear(len(LETTERS), 4), SigmoidLoss()
        self.num_classes, self.by_hand = 4, by_hand

    def forward(self, inputs, samples):
        logits = self.fc(torch.stack([inputs, -inputs], dim=1).flatten(0, 1))
        labels = [n for one in samples for n in (int(one.gt_label), 4)]
        labels = torch.tensor(labels, device=logits.device)
        weight = logits.new_ones(len(samples), 2, 4, dtype=torch.float)
        for image, sample in enumerate(samples if self.by_hand else ()):
            weight[image, 1, slice(2, 4) if sample.name in 'ab' else slice(2)] = 0
        return self.loss_cls(logits, labels, weight.flatten(0, 1))


@MODELS.register_module()
class Spotter(BaseModel):
    def __init__(self, head=None, by_hand=False):
        super().__init__()
        self.backbone, self.head = (
            nn.Linear(len(LETTERS), len(LETTERS)),
            SpotHead(by_hand),
        )

    def forward(self, inputs, data_samples, mode):
        if mode == 'predict':
            for sample in data_samples:
                sample.pred_label = sample.gt_label
            return data_samples
        return dict(loss=self.head(self.backbone(torch.stack(inputs)), data_samples))


register_head(Spotter, StockLoss())
register_head(SpotHead, ClassScores(image_by_image=True, method='forward'))
register_loss(SigmoidLoss, 'sigmoid')
