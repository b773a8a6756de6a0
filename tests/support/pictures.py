"""Finding an image in a sheet, wherever it stands and however much it is enlarged."""

import numpy as np


def contains(sheet, part, zoom=1):
    whole, part = np.asarray(sheet), np.asarray(part).repeat(zoom, axis=0).repeat(zoom, axis=1)
    height, width, _ = part.shape
    marked = int(part.std(axis=(1, 2)).argmax())  # A row that is not blank narrows the search.
    for top in range(len(whole) - height + 1):
        row, at = whole[top + marked].tobytes(), -1
        while (at := row.find(part[marked].tobytes(), at + 1)) >= 0:
            if np.array_equal(whole[top : top + height, at // 3 : at // 3 + width], part):
                return True
    return False
