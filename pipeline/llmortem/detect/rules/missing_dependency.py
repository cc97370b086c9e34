"""The values in missing_dependency's advice."""

from typing import Any

# The modules whose package has another name.
_PACKAGES = {
    "cv2": "opencv-python-headless", "pil": "pillow", "yaml": "pyyaml", "zmq": "pyzmq", "sklearn": "scikit-learn",
    "flashinfer": "flashinfer-python", "pkg_resources": "setuptools<81", "distutils": "setuptools",
    "pynvml": "nvidia-ml-py", "cpuinfo": "py-cpuinfo", "mooncake": "mooncake-transfer-engine",
    "opentelemetry": "opentelemetry-sdk", "google": "protobuf", "runai_model_streamer": "vllm[runai]",
}  # fmt: skip


def more_parameters(found: dict[str, Any]) -> dict[str, Any]:
    name = found.get("package", "").lower()
    return {"pip_name": _PACKAGES.get(name, name)}
