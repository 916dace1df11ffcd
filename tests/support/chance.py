"""Pictures for the tests of random stages."""

import numpy as np

from tests.support import pictures
from tests.support.common import noise


def varied_photos(count, least=13, most=70):
    """Parts of a photo, in as many sizes. Some are noise, of low contrast, or of one colour."""
    rng, whole, photos = np.random.default_rng(count), pictures.photo(most + 200, most + 200), []
    for at, size in enumerate(rng.choice((most - least) ** 2, count, replace=False)):
        (height, width), (top, left) = np.add(divmod(size, most - least), least), rng.integers(0, 200, 2)
        part = whole[top : top + height, left : left + width].copy()
        photos.append(
            {1: noise(part.shape, "uint8", at), 3: part // 16 + 90, 5: part * 0 + part[0, 0]}.get(at % 8, part)
        )
    return photos
