"""How mmpose's metrics are fitted to a set's keypoints."""

from __future__ import annotations

from typing import Any

import numpy as np

from ..common.coco import changed_api
from ..common.metrics import MetricRules, ScoredClasses, ScoresOwnFiles


class Coco(MetricRules):
    """Rules for ``CocoMetric``, which gets its annotations less dropped keypoints."""

    def needs_own_classes(self, metric: Any) -> bool:
        return False

    def overrides(self, metric: Any, classes: ScoredClasses) -> dict[str, Any]:
        kept = [n for n, name in enumerate(classes.own) if name in classes.label_of]
        if len(kept) == len(classes.own):
            return {}
        annotations = []
        for annotation in metric.coco.dataset.get('annotations', ()):
            points = np.reshape(annotation['keypoints'], (-1, 3))[kept]
            count = int(np.count_nonzero(points[:, 2]))
            annotations.append(
                dict(annotation, keypoints=points.ravel().tolist(), num_keypoints=count)
            )
        return dict(coco=changed_api(metric.coco, annotations=annotations))


class Distance(MetricRules):
    """Rules for distance metrics, which may normalise by two keypoints' numbers."""

    def needs_own_classes(self, metric: Any) -> bool:
        by_torso = 'torso' in (getattr(metric, 'norm_item', None) or ())
        return by_torso or getattr(metric, 'norm_mode', None) == 'keypoint_distance'


RULES = {
    'mmpose.CocoMetric': Coco(),
    **dict.fromkeys(('mmpose.PCKAccuracy', 'mmpose.NME'), Distance()),
    **dict.fromkeys(
        (
            'mmpose.CocoWholeBodyMetric',
            'mmpose.JhmdbPCKAccuracy',
            'mmpose.KeypointPartitionMetric',
            'mmpose.MpiiPCKAccuracy',
            'mmpose.PoseTrack18Metric',
        ),
        ScoresOwnFiles(),
    ),
}
