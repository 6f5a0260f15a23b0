"""Opening an index's image, whether it is a file or comes from code."""

from detector.datasets.images.decode import EncodedImage
from detector.datasets.images.digests import digest_of
from detector.datasets.index import Index
from detector.errors import DataError
from detector.images import Image


def open_image(index: Index, i: int) -> EncodedImage | Image:
    """Return image `i` as a file to decode, or as pixels if its `reader` gives those. Raises `UnreadableImage`."""
    if index.is_file(i):
        return EncodedImage(index.path(i))
    assert index.reader
    content = index.reader(index.files[i])
    if not isinstance(content, bytes):
        return content
    # Forked workers that share an open archive get each other's bytes, which may well be sound images.
    if index.digests is not None and digest_of(content) != index.digests[i]:
        raise DataError(
            f"{index.files[i]} is not the image that `read` gave for it at first. It must give the same at every "
            "call, so open files and connections inside it: workers cannot share them. If the data has changed, "
            "start again, with a new `version` if you give one."
        )
    return EncodedImage(index.path(i), content)


def open_file(index: Index, i: int) -> EncodedImage:
    """Return image `i` as a file, which a bare `reader` of pixels cannot give."""
    image = open_image(index, i)
    if not isinstance(image, EncodedImage):
        raise DataError(f"{index.files[i]} comes from code that gives no file. Read it with load_records.")
    return image
