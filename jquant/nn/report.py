"""What was quantized, and why the rest was not."""

import collections
import dataclasses
import warnings


@dataclasses.dataclass(frozen=True, repr=False)
class Report:
    """Of `jquant.quantize_function`. Print it for a summary.

    Attributes:
        quantized: By path, what each packed parameter is used in.
        dense: By path, why each other floating-point parameter stayed dense.
        sizes: By path, the number of elements of each.
    """

    quantized: dict[str, str]
    dense: dict[str, str]
    sizes: dict[str, int]

    @property
    def share(self) -> float:
        """Of all the parameters' elements, those that are quantized: from 0 to 1."""
        return sum(self.sizes[path] for path in self.quantized) / max(sum(self.sizes.values()), 1)

    def __repr__(self) -> str:
        total = sum(self.sizes.values())
        shown = min(self.share, 0.9999) if self.dense else self.share  # Not rounded up to all.
        lines = [f"{shown:.2%} of {total:,} parameters are quantized."]
        for state, notes in ("quantized", self.quantized), ("dense", self.dense):
            alike = collections.defaultdict(list)
            for path in sorted(notes, key=self.sizes.__getitem__, reverse=True):
                alike[notes[path]].append(path)
            for note, paths in alike.items():
                share = sum(self.sizes[path] for path in paths) / max(total, 1)
                others = f" (and {len(paths) - 1} more)" * (len(paths) > 1)
                lines.append(f"{share:8.2%} {state}: {paths[0]}{others} {note}")
        return "\n".join(lines)


def warn_if_mostly_dense(quantized: int, dense: int, advice: str) -> None:
    """`dense` does not count the parameters that the caller asked to leave."""
    if dense > quantized:
        message = f"Most parameters stay dense: {dense:,}, against {quantized:,} quantized."
        warnings.warn(f"{message} {advice}", stacklevel=3)
