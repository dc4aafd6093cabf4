"""A model that reads each class off the colours, and so makes metrics exact."""

import numpy as np
import torch
from mmengine.model import BaseModel
from mmengine.registry import MODELS
from mmengine.structures import InstanceData, PixelData
from PIL import Image

from mmext_omni.partial_labels import StockLoss, register_head
from tests.support import toys  # noqa: F401  (it spares the run yapf)
from tests.support.toolboxes.data import RGB

#: Main's label for red, green and blue. mmpretrain sorts its folders.
LABELS = dict(mmdet=[0, 1, 2], mmseg=[0, 1, 10], mmpretrain=[2, 1, 0])


@MODELS.register_module()
class Oracle(BaseModel):
    """`colours` are those of its classes, if not main's. `heads` are only for show."""

    def __init__(self, toolbox, colours=None, **heads):
        super().__init__()
        self.toolbox, self.colours = toolbox, colours
        self.weight = torch.nn.Parameter(torch.zeros(1))
        #: The (true label by colour, given label) of all that it was trained on.
        self.trained = set()

    def forward(self, inputs, data_samples, mode):
        if mode == 'predict':
            return [self.predict(sample) for sample in data_samples]
        for image, sample in zip(inputs, data_samples):
            self.learn(image.flip(0), sample)
        return dict(loss=self.weight.sum())

    def labels_of(self, rgb):
        if self.colours:
            palette = torch.tensor([RGB[colour] for colour in self.colours])
            return (rgb.movedim(0, -1)[..., None, :] - palette).abs().sum(-1).argmin(-1)
        return torch.tensor(LABELS[self.toolbox])[rgb.long().argmax(0)]

    def at_centres(self, rgb, boxes):
        boxes = getattr(boxes, 'tensor', boxes)
        x, y = ((boxes[:, :2] + boxes[:, 2:]) / 2).long().T
        return self.labels_of(rgb[:, y, x])

    def learn(self, rgb, sample):
        if self.toolbox == 'mmdet':
            found = self.at_centres(rgb, sample.gt_instances.bboxes)
            self.trained |= set(
                zip(found.tolist(), sample.gt_instances.labels.tolist())
            )
        elif self.toolbox == 'mmseg':
            found, given = self.labels_of(rgb), sample.gt_sem_seg.data[0]
            for label in given.unique().tolist():
                self.trained.add((int(found[given == label].mode()[0]), label))
        elif self.toolbox == 'mmpretrain':
            self.trained.add((int(self.labels_of(rgb[:, 9, 9])), int(sample.gt_label)))

    def predict(self, sample):
        rgb = torch.tensor(np.array(Image.open(sample.img_path))).permute(2, 0, 1)
        if self.toolbox == 'mmdet':
            boxes = sample.gt_instances.bboxes
            boxes = getattr(boxes, 'tensor', boxes)
            sample.pred_instances = InstanceData(
                bboxes=boxes,
                labels=self.at_centres(rgb, boxes),
                scores=torch.ones(len(boxes)),
            )
        elif self.toolbox == 'mmseg':
            sample.pred_sem_seg = PixelData(data=self.labels_of(rgb)[None])
        elif self.toolbox == 'mmpretrain':
            label = self.labels_of(rgb[:, 9, 9])
            sample.set_pred_label(label).set_pred_score(
                torch.eye(len(self.colours or 'rgb'))[label]
            )
        else:
            points = np.reshape(sample.raw_ann_info['keypoints'], (1, 17, 3))
            sample.pred_instances = InstanceData(
                keypoints=points[..., :2].astype(float),
                keypoint_scores=np.ones((1, 17)),
            )
        return sample


register_head(Oracle, StockLoss())
