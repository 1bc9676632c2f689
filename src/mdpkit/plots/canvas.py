"""A figure that belongs to no backend, so that making one changes nothing global."""

import io

from matplotlib.figure import Figure


class Canvas(Figure):
    def _repr_png_(self) -> bytes:
        """For notebooks, which otherwise show figures only after pyplot has been used."""
        picture = io.BytesIO()
        self.savefig(picture, format="png")
        return picture.getvalue()
