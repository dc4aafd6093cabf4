"""Config files for the commands."""

from pathlib import Path

CONFIG = str(Path(__file__).with_name('toy_config.py'))


def config_with(text):
    Path('mine.py').write_text(f'_base_ = {CONFIG!r}\n{text}\n')
    return 'mine.py'
