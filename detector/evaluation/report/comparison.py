"""A comparison of models as one page that needs no other file."""

from pathlib import Path

from detector.evaluation.comparison import Comparison
from detector.evaluation.report.canvas import PALETTE
from detector.evaluation.report.folder import replace_files
from detector.evaluation.report.plots import comparison_plots
from detector.evaluation.report.writing import PAGE, template
from detector.privacy import short_names

MOST_MODELS = len(PALETTE)
"""As many as the plots have colours."""


def write_comparison(folder: Path, comparison: Comparison) -> Path:
    """Replace the report in `folder` by this comparison, and return the path of its page."""
    plots = comparison_plots(comparison)
    first, *others = (model.name for model in comparison.models)
    names = short_names(str(model.path) for model in comparison.models)
    facts = {model.name: names[str(model.path)] for model in comparison.models} | {"Data": comparison.data}
    title = f"{', '.join(others)} against {first}"
    page = template("comparison.html").render(title=title, facts=facts, comparison=comparison, plots=plots)
    replace_files(folder, {f"{name}.png": plot for name, plot in plots.items()} | {PAGE: page.encode()})
    return folder / PAGE
