import dataclasses
from pathlib import Path

import matplotlib
import numpy as np
import pytest
from fontTools.fontBuilder import FontBuilder
from fontTools.pens.ttGlyphPen import TTGlyphPen
from matplotlib import font_manager

from mmext_omni import preview_schedule
from mmext_omni.preview.plot import draw
from tests.support.previews import config
from tests.support.toys import by_epoch, source


def with_curves(curves, **changes):
    return dataclasses.replace(preview_schedule(config()), curves=curves, **changes)


def test_epochs_below_iterations_above_and_shares_in_a_second_panel():
    cfg = config(train_cfg=by_epoch(4, sources={'_web': source(8, 'web')}))
    curve, shares = draw([preview_schedule(cfg)], path=Path('lr.png')).axes
    (upper,) = curve.child_axes
    assert (shares.get_xlabel(), shares.get_xlim()) == ('epoch', (0, 4))
    assert (upper.get_xlabel(), upper.get_xlim()) == ('iteration', (0, 20))
    assert [text.get_text().strip() for text in shares.get_legend().texts] == [
        '_web',
        'main',
    ]


def test_a_short_warm_up_and_a_single_spike_survive_a_million_iterations():
    values = np.minimum(np.arange(10**6) / 500, 1)
    values[777_777] = 0.123
    whole, warm_up = draw([with_curves(dict(all=values), epoch_length=10**4)]).axes
    assert 0.123 in whole.lines[0].get_ydata()
    assert len(whole.lines[0].get_ydata()) < 10**4
    assert 500 < warm_up.get_xlim()[1] < 1000


def test_fifty_groups_get_a_colour_bar_and_a_few_get_a_legend():
    curves = {f'layers.{n}': np.full(20, 0.9**n) for n in range(50)}
    many = draw([with_curves(curves)], log_y=True)
    assert (len(many.axes[0].lines), many.legends) == (50, [])
    assert many.axes[1].get_yticklabels()[-1].get_text() == 'layers.0'
    few = draw([with_curves(dict(list(curves.items())[:3]))])
    assert [text.get_text() for text in few.legends[0].texts] == list(curves)[:3]


def test_users_text_stays_text():
    name = r'$\nope$ for $5'
    schedules = [with_curves(dict(all=np.ones(20)), name=name)] * 2
    with matplotlib.rc_context({'svg.fonttype': 'none'}):
        draw(schedules, path=Path('lr.svg'), title=name)
    assert Path('lr.svg').read_text().count(f'>{name}') == 3


def install_font(characters):
    builder = FontBuilder(1000, isTTF=True)
    builder.setupGlyphOrder(names := ['.notdef', 'sign'])
    builder.setupCharacterMap(dict.fromkeys(map(ord, characters), 'sign'))
    builder.setupGlyf({name: TTGlyphPen(None).glyph() for name in names})
    builder.setupHorizontalMetrics(dict.fromkeys(names, (1000, 0)))
    builder.setupHorizontalHeader(ascent=800, descent=-200)
    builder.setupNameTable(dict(familyName='Made Up', styleName='Regular'))
    builder.setupOS2()
    builder.setupPost()
    builder.save('made_up.ttf')


@pytest.mark.filterwarnings('error:Glyph.*missing')
def test_names_are_drawn_in_any_installed_font_that_has_them(monkeypatch):
    install_font('网络图片标题')
    monkeypatch.setattr(font_manager, 'X11FontDirectories', [str(Path.cwd())])
    cfg = config(train_cfg=by_epoch(4, sources={'网络图片': source(8, 'web')}))
    figure = draw([preview_schedule(cfg)], path=Path('lr.png'), title='标题')
    assert len(figure.axes[1].get_legend().texts[0].get_fontfamily()) > 1
