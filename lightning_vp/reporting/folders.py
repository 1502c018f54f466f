"""The folder of the library's files for a run, and the loggers that take pictures and text themselves."""

import io
from collections.abc import Callable
from typing import Any

import fsspec
from lightning.pytorch import Trainer

from lightning_vp.reporting.reading import FOLDER
from lightning_vp.reporting.writer import is_board


def folder_of(trainer: Trainer, logger: Any) -> str | None:
    """Return a folder that no other run has. Where the logger names none, it is beside Lightning's checkpoints."""
    if type(logger).__name__ == "DummyLogger":
        return None
    if logger.log_dir:
        return f"{logger.log_dir}/{FOLDER}"
    version = logger.version if isinstance(logger.version, str) else f"version_{logger.version}"
    return f"{logger.save_dir or trainer.default_root_dir}/{logger.name}/{version}/{FOLDER}"


def _opened(path: str) -> tuple[Any, str]:
    """Return a file system and the path in it. A local name may hold what fsspec would read as part of a URL."""
    return fsspec.core.url_to_fs(path) if "://" in path else (fsspec.filesystem("file"), path)


def remove(folder: str, stale: Callable[[str], bool]) -> None:
    """Remove files by name."""
    files, path = _opened(folder)
    for file in files.ls(path, detail=False) if files.isdir(path) else ():
        if stale(file.rpartition("/")[2]):
            files.rm_file(file)


def write(folder: str, name: str, content: bytes) -> None:
    """Replace a file at one stroke, so that a reader never meets half of it."""
    files, path = _opened(f"{folder}/{name}")
    files.makedirs(path.rpartition("/")[0], exist_ok=True)
    with files.open(f"{path}.part", "wb") as file:
        file.write(content)
    files.mv(f"{path}.part", path)


def _keeps_artifacts(logger: Any) -> bool:
    """Say whether a logger's client stores files by run, as MLflow's does."""
    return hasattr(logger, "run_id") and hasattr(logger.experiment, "log_text")


def send_image(logger: Any, name: str, png: bytes, step: int) -> None:
    """Give a picture to a logger, if it takes any."""
    from PIL import Image

    image = Image.open(io.BytesIO(png))
    if is_board(logger):
        from tensorboard.compat.proto.summary_pb2 import Summary

        encoded = Summary.Image(width=image.width, height=image.height, colorspace=4, encoded_image_string=png)
        value = Summary.Value(tag=f"vp_figures/{name}", image=encoded)
        logger.experiment.file_writer.add_summary(Summary(value=[value]), step)
    elif hasattr(logger, "log_image"):
        logger.log_image(f"vp_figures/{name}", [image], step)
    elif _keeps_artifacts(logger):
        logger.experiment.log_image(logger.run_id, image, f"{FOLDER}/{name}.png")


def send_text(logger: Any, tag: str, markdown: str, step: int) -> None:
    """Give Markdown to a logger, if it takes any."""
    if is_board(logger):
        logger.experiment.add_text(tag, markdown, step)
    elif hasattr(logger, "log_text"):
        logger.log_text(tag, columns=["text"], data=[[line] for line in markdown.splitlines() if line], step=step)
    elif _keeps_artifacts(logger):
        logger.experiment.log_text(logger.run_id, markdown, f"{FOLDER}/{tag.removeprefix('vp_')}.md")
