"""onnxloop as a pass of Olive. This is the only module that imports Olive."""

import json
from pathlib import Path
from typing import Any

from olive.model import ONNXModelHandler
from olive.model.utils import resolve_onnx_path
from olive.package_config import OlivePackageConfig
from olive.passes import Pass
from olive.passes.pass_config import PassConfigParam

from onnxloop import api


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
        result = verb(model.model_path, output, **{"device": device} | config.options)
        attributes = dict(model.model_attributes or {})
        if result.library_path:  # Olive copies these along through later passes
            attributes["additional_files"] = [*attributes.get("additional_files", ()), str(result.library_path)]
        return ONNXModelHandler(
            output.parent,
            output.name,
            inference_settings=model.inference_settings,
            use_ort_extensions=model.use_ort_extensions,
            model_attributes=attributes,
        )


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
