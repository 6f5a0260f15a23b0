"""The splits that lists of names or the images' folders state, where one set of labels covers them all."""

from collections import defaultdict
from collections.abc import Sequence
from dataclasses import dataclass
from pathlib import Path

from detector.datasets.discovery.finder import Finder, Match, fold, stem
from detector.datasets.discovery.folders import has_meaning, split_of
from detector.datasets.parsing import read_lines


@dataclass(frozen=True)
class Part:
    """One split's share of the images that some labels describe."""

    split: str
    lists: tuple[tuple[str, Path], ...]
    """Each split's list of names, with train first: an image that is also in a later one belongs there."""
    tops: tuple[Path, ...]
    """The folders below which a folder's name states a split."""

    def splits(self, names: Sequence[str], matches: Sequence[Match], finder: Finder) -> list[str]:
        """Return each image's split, or nothing for one that no list has although train has its own."""
        by_file, by_stem = {}, defaultdict[str, str](str)
        for split, file in self.lists:
            listed = [line.strip('"') for _, line in read_lines(file)]
            for name, match in zip(listed, finder.find_all(listed, [file.parent]), strict=True):
                by_file.update(dict.fromkeys(match.fits, split))
                if not match.fits:
                    by_stem[fold(stem(name))] = split
        default = "" if "train" in dict(self.lists) else "train"
        return [
            (by_file.get(match.file) if match.file else by_stem[fold(stem(name))])
            or self._of_folder(match.file or name)
            or default
            for name, match in zip(names, matches, strict=True)
        ]

    def _of_folder(self, file: str) -> str | None:
        """Return the split of the innermost folder that is named for one and for nothing else, unlike `test site`."""
        if not self.tops:
            return None
        path = Path(file.replace("\\", "/"))
        top = next((top for top in self.tops if path.is_relative_to(top)), None)
        folders = path.relative_to(top).parts[:-1] if top else path.parts[-3:-1]
        return split_of(*filter(has_meaning, reversed(folders)))
