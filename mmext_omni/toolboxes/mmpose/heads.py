"""Where mmpose's heads keep a row for each keypoint."""

from __future__ import annotations

from ..common.heads import ClassLayer

LAYERS = (
    ClassLayer(r'head\.final_layer2?(\.conv|\.bn)?', widths=(1, 3)),  # UDP has offsets
    ClassLayer(r'head\.fc', widths=(2, 4)),  # coordinates, and RLE's sigmas
    ClassLayer(r'out_kpt(_vis)?\.\d+', widths=(1, 2)),
)
ENTANGLED = tuple(
    f'mmpose.{name}Head'
    for name in ('AssociativeEmbedding', 'CID', 'DEKR', 'MSPN', 'RTMO', 'VisPredict')
)
