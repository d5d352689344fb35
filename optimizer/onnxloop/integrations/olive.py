"""onnxloop as a pass of Olive. This is the only module that imports Olive."""

import json
import shutil
from collections.abc import Container
from pathlib import Path
from typing import Any

import onnx
from olive.common.utils import load_weights
from olive.model import ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.package_config import OlivePackageConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

from onnxloop import api
from onnxloop.graph.protos import names_of


class OnnxLoop(Pass):
    """Optimize or compile the loops of an ONNX model."""

    @classmethod
    def _default_config(cls, accelerator_spec: Any) -> dict[str, PassConfigParam]:
        return {
            "compile": PassConfigParam(
                type_=bool, default_value=False, description="Also build a kernel library beside the model."
            ),
            "options": PassConfigParam(
                type_=dict[str, Any], default_value={}, description="Keywords of onnxloop.optimize or onnxloop.compile."
            ),
        }

    @staticmethod
    def is_accelerator_agnostic(accelerator_spec: Any) -> bool:
        return False

    def _run_for_config(self, model: ONNXModelHandler, config: Any, output_model_path: str) -> ONNXModelHandler:
        output = Path(resolve_onnx_path(output_model_path, Path(model.model_path).name))
        device = "cuda" if self.accelerator_spec.execution_provider == "CUDAExecutionProvider" else "cpu"
        verb = api.compile if config.compile else api.optimize
        options = {"device": device} | config.options
        if model.external_initializers_path:
            source, change = _with_inputs_for(load_weights(model.external_initializers_path), model.model_path)
            result = verb(source, output, **options)
            _undo(change, output)
        else:
            result = verb(model.model_path, output, **options)
        for path in filter(None, (model.external_initializers_path, model.constant_inputs_path)):
            if not (copy := output.with_name(Path(path).name)).exists() or not copy.samefile(path):
                shutil.copyfile(path, copy)
        attributes = dict(model.model_attributes or {})
        if result.library_path:  # Olive copies these along through later passes
            attributes["additional_files"] = [*attributes.get("additional_files", ()), str(result.library_path)]
        return ONNXModelHandler(
            output.parent,
            output.name,
            inference_settings=model.inference_settings,
            use_ort_extensions=model.use_ort_extensions,
            model_attributes=attributes,
            external_initializers_file_name=_name_of(model.external_initializers_path),
            constant_inputs_file_name=_name_of(model.constant_inputs_path),
        )


def _name_of(path: str | None) -> str | None:
    return path and Path(path).name


def _with_inputs_for(names: Container[str], path: str) -> tuple[onnx.ModelProto, onnx.GraphProto]:
    """A session is given these weights as it opens, and they may be any adapter's. So rewrites see them as inputs.

    Also returns the initializers that were taken out, and the inputs that were added.
    """
    model, change = onnx.load(path, load_external_data=False), onnx.GraphProto()
    change.initializer.extend(_take(model.graph.initializer, names))
    declared = set(names_of(model.graph.input))
    for tensor in change.initializer:
        if tensor.name not in declared:
            change.input.append(onnx.helper.make_tensor_value_info(tensor.name, tensor.data_type, tensor.dims))
    model.graph.input.extend(change.input)
    onnx.load_external_data_for_model(model, str(Path(path).parent))
    return model, change


def _undo(change: onnx.GraphProto, path: Path) -> None:
    model = onnx.load(path, load_external_data=False)
    _take(model.graph.input, set(names_of(change.input)))
    model.graph.initializer.extend(change.initializer)
    path.write_bytes(model.SerializeToString())


def _take(field: Any, names: Container[str]) -> list[Any]:
    return [field.pop(at) for at in reversed(range(len(field))) if field[at].name in names]


def package_config() -> dict[str, Any]:
    """Olive's list of passes with this one added, for `package_config=` or `--package-config`."""
    config = json.loads(Path(OlivePackageConfig.get_default_config_path()).read_text(encoding="utf-8"))
    config["passes"][OnnxLoop.__name__] = {
        "module_path": f"{__package__}.olive.{OnnxLoop.__name__}",
        "supported_providers": ["*"],
        "supported_accelerators": ["*"],
        "supported_precisions": ["*"],
    }
    return config


if __name__ == "__main__":
    print(json.dumps(package_config(), indent=2))
