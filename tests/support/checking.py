"""Runs omni-check, and reads its page."""

import base64
import io
import re
from pathlib import Path
from xml.etree import ElementTree

import numpy as np
from PIL import Image

from mmext_omni.cli import check


class Checked:
    """The exit status of a check of `cfg`, and its page."""

    def __init__(self, cfg, *flags):
        if not isinstance(cfg, (str, Path)):
            cfg.dump('checked.py')
            cfg = 'checked.py'
        self.status = 0
        try:
            check.main([str(cfg), '--out', 'page.html', *map(str, flags)])
        except SystemExit as stop:
            self.status = stop.code
            if stop.code != 1:
                raise
        self.html = Path('page.html').read_text()
        body = self.html[self.html.index('<body>') : self.html.index('</html>')]
        body = re.sub(r'<(br|img[^>]*)>', r'<\1/>', body).replace(' open>', '>')
        self.body = ElementTree.fromstring(body)
        self.problems, self.warnings, self.notes = (
            [one.text for one in self.body.findall(f'.//li[@class="{kind}"]')]
            for kind in ('problem', 'warning', 'note')
        )

    def table(self, *headings):
        """The rows, by their names, of the first table whose headings begin so."""
        for table in self.body.iter('table'):
            first, *rows = ([c.text or '' for c in row] for row in table.iter('tr'))
            if all(map(str.startswith, first, headings)):
                return {name: cells for name, *cells in rows}
        raise KeyError(headings)

    def figures(self, title=''):
        """The caption's lines and the pixels of each picture under such a title."""
        return [
            (list(figure.find('figcaption').itertext()), _pixels(figure.find('img')))
            for gallery in self.body.iter('details')
            if gallery.find('summary').text.startswith(title)
            for figure in gallery.iter('figure')
        ]


def _pixels(image):
    if image is not None:
        content = base64.b64decode(image.get('src').partition(',')[2])
        return np.asarray(Image.open(io.BytesIO(content)))
