"""Where mmseg's heads keep a row for each class."""

from __future__ import annotations

from ..common.heads import ClassLayer

LAYERS = (ClassLayer(r'(pam_|cam_)?conv_seg|(aux|p)_cls_seg|decode_head\.se_layer'),)
