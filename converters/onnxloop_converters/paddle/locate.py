"""Finds the program that a file, a prefix or a folder stands for."""

from pathlib import Path

from onnxloop.errors import OnnxloopError

OLD_NAME = "__model__"
PROGRAM_SUFFIXES = (".json", ".pdmodel")  # in the order in which Paddle tries them
PARAMETER_SUFFIXES = (".pdiparams", ".pdparams")


def find_program(path: Path) -> Path | None:
    if path.is_dir() and (found := _in_folder(path)):
        return found
    if _is_program(path):
        return path
    weights = path.suffix in PARAMETER_SUFFIXES and path.is_file()
    prefix = path.with_suffix("") if weights else path
    if weights or not path.is_file():
        found = next(filter(_is_program, (Path(f"{prefix}{suffix}") for suffix in PROGRAM_SUFFIXES)), None)
        if weights and not found:
            raise OnnxloopError(
                f"{path} holds only parameters, and there is no {prefix.name}.pdmodel or .json beside it"
            )
        return found
    return None


def _in_folder(folder: Path) -> Path | None:
    if old := next(filter(_is_program, (folder / OLD_NAME, folder / "model")), None):
        return old
    files = [file for suffix in reversed(PROGRAM_SUFFIXES) for file in sorted(folder.glob(f"*{suffix}"))]
    programs = {file.stem: file for file in files if _is_program(file)}
    if len(programs) > 1:
        names = ", ".join(file.name for file in programs.values())
        raise OnnxloopError(f"{folder} holds several Paddle programs, so name one: {names}")
    return next(iter(programs.values()), None)


def _is_program(path: Path) -> bool:
    if not path.is_file():
        return False
    if path.suffix == ".json":
        try:
            with path.open("rb") as file:
                return b'"base_code"' in file.read(256) or path.with_suffix(".pdiparams").is_file()
        except OSError as error:
            raise OnnxloopError(f"cannot read {path}: {error.strerror}") from error
    if path.name == "model":
        return path.with_name("params").is_file()
    return path.name == OLD_NAME or path.suffix == ".pdmodel"
