"""Which kind of thing an .npz file of mdpkit's own holds."""

from pathlib import Path
from typing import Any

from mdpkit.errors import ModelError
from mdpkit.model.mdp import MDP
from mdpkit.native.archive import Archive, write_archive
from mdpkit.native.packing import pack_model, unpack_model
from mdpkit.native.results import read_result, write_result
from mdpkit.results.solution import Evaluation


def write(obj: Any, path: Path) -> None:
    if isinstance(obj, MDP):
        write_archive(path, "model", pack_model(obj) | (obj.packed_log() if hasattr(obj, "packed_log") else {}))
    elif isinstance(obj, Evaluation):
        write_result(obj, path)
    elif hasattr(obj, "packed"):
        write_archive(path, obj.file_kind, obj.packed())
    else:
        raise ModelError(
            f"An .npz file holds a model, a solution, an evaluation, a fit, a plan or a learning run. "
            f"Save this {type(obj).__name__} as a table, such as a .csv or .parquet file."
        )


def read(archive: Archive) -> Any:
    if archive.kind == "model":
        model = unpack_model(archive)
        if "log_pair" not in archive:
            return model
        from mdpkit.tables.estimate import Estimate

        return Estimate.with_packed_log(model, archive)
    if archive.kind == "fit":
        from mdpkit.approximation.saved import SavedFit  # SciPy is slow to import

        return SavedFit(archive)
    if archive.kind == "plan":
        from mdpkit.planning.saved import SavedPlan

        return SavedPlan(archive)
    if archive.kind == "learning":
        from mdpkit.learning.fitted.result import FeatureLearning

        return FeatureLearning.unpacked(archive)
    if archive.kind == "learnt table":
        from mdpkit.learning.result import Learning

        return Learning.unpacked(archive)
    if archive.kind not in ("solution", "evaluation"):
        raise ModelError(f"{archive.path} holds a {archive.kind}, which this mdpkit does not know. Upgrade mdpkit.")
    return read_result(archive)
