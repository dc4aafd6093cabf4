"""A classifier and datasets with named classes, made of mmengine alone."""

import torch
from mmengine.dataset import BaseDataset
from mmengine.evaluator import BaseMetric
from mmengine.model import BaseModel
from mmengine.registry import DATASETS, METRICS, MODELS
from mmengine.structures import BaseDataElement
from torch import nn
from torch.utils.data import IterableDataset

LETTERS = 'abcdef'


def pack(row):
    """A sample's input is the one-hot of its name, whatever its number."""
    sample = BaseDataElement(gt_label=torch.tensor([row['gt_label']]), name=row['name'])
    inputs = torch.eye(len(LETTERS))[LETTERS.index(row['name'])]
    return dict(inputs=inputs, data_samples=sample)


def rows_of(names, size):
    labels = (row % len(names) for row in range(size))
    return [dict(gt_label=label, name=names[label]) for label in labels]


@DATASETS.register_module()
class Letters(BaseDataset):
    def __init__(self, names, size=6):
        self.size = size
        super().__init__(metainfo=dict(classes=tuple(names)), pipeline=[pack])

    def load_data_list(self):
        return rows_of(self.metainfo['classes'], self.size)

    def get_gt_labels(self):
        return [self.get_data_info(row)['gt_label'] for row in range(len(self))]


@DATASETS.register_module()
class PlainLetters:
    """No dataset of mmengine's, so only its samples show its labels."""

    def __init__(self, names, size=6):
        self.metainfo, self.rows = dict(classes=tuple(names)), rows_of(names, size)

    def __len__(self):
        return len(self.rows)

    def __getitem__(self, row):
        return pack(self.rows[row])


class LetterStream(IterableDataset):
    def __init__(self, names):
        self.metainfo = dict(classes=tuple(names))

    def __iter__(self):
        return map(pack, rows_of(self.metainfo['classes'], 6))


@MODELS.register_module()
class LetterClassifier(BaseModel):
    def __init__(self, head):
        super().__init__()
        self.head = nn.ModuleDict(dict(fc=nn.Linear(len(LETTERS), head['num_classes'])))
        self.head.num_classes = head['num_classes']
        #: Each name that it was trained on, with its label.
        self.trained = set()

    def forward(self, inputs, data_samples, mode):
        scores = self.head.fc(torch.stack(inputs))
        if mode == 'predict':
            for sample, score in zip(data_samples, scores.softmax(1)):
                sample.set_data(dict(pred_score=score, pred_label=score.argmax()[None]))
            return data_samples
        labels = torch.cat([sample.gt_label for sample in data_samples])
        self.trained |= {(one.name, int(one.gt_label)) for one in data_samples}
        return dict(loss=nn.functional.cross_entropy(scores, labels))


@METRICS.register_module()
class Hits(BaseMetric):
    default_prefix = ''

    def process(self, data_batch, data_samples):
        self.results += [
            bool(one['pred_label'] == one['gt_label']) for one in data_samples
        ]

    def compute_metrics(self, results):
        return dict(hits=sum(results) / len(results))


def letters(names, kind='Letters', **keys):
    sampler = dict(type='DefaultSampler', shuffle=False)
    return dict(
        dataset=dict(type=kind, names=names), batch_size=2, sampler=sampler, **keys
    )


def classifier(count):
    return dict(type='LetterClassifier', head=dict(num_classes=count))
