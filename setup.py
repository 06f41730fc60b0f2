import runpy
from pathlib import Path

from setuptools import find_packages, setup

COMMANDS = [
    "preprocess",
    "train",
    "generate",
    "interactive",
    "translate",
    "score",
    "validate",
    "evaluate",
    "adapters",
    "average_checkpoints",
    "adapt",
    "serve",
]

HUB = ["huggingface_hub>=1.0", "tokenizers>=0.20"]
# Lingua has no build for Python 3.15. Without it, fairseq-evaluate omits one metric, and fairseq-serve
# cannot identify languages.
LINGUA = "lingua-language-detector>=2.0; python_version < '3.15'"
EVALUATE = [LINGUA, "matplotlib>=3.8"]
SERVE = [
    LINGUA,
    "httptools>=0.6",
    "prometheus-client>=0.20",
    "python-multipart>=0.0.18",
    "starlette>=1.0",
    "uvicorn>=0.59",
]
WANDB = ["wandb>=0.32"]

setup(
    name="fairseq-adapters",
    version=runpy.run_path(str(Path(__file__).parent / "fairseq/__init__.py"))["__version__"],
    description="Adapt translation models with adapters, through fairseq's commands and files",
    long_description=Path(__file__).with_name("README.md").read_text(encoding="utf-8"),
    long_description_content_type="text/markdown",
    license="MIT",
    python_requires=">=3.12",
    packages=find_packages(include=["fairseq", "fairseq.*"]),
    package_data={"fairseq": ["py.typed"], "": ["*.html"]},
    install_requires=[
        "babel>=2.16",
        "jinja2>=3.1",
        "langcodes>=3.5.1",
        "lxml>=6.0",
        "numba>=0.62",
        "numpy>=2.0",
        "protobuf>=4.21",
        "regex>=2024.4",
        "sacrebleu>=2.4",
        "sacremoses>=0.1.1",
        "safetensors>=0.4",
        "sentencepiece>=0.2",
        "sentencex>=1.0",
        "subword-nmt>=0.3.8",
        "tabulate>=0.10",
        "tensorboard>=2.16",
        "torch>=2.11",
        "tqdm>=4.66",
    ],
    extras_require={
        "evaluate": EVALUATE,
        "ctranslate2": ["ctranslate2>=4.5"],
        "hub": HUB,
        "serve": SERVE,
        "wandb": WANDB,
        "dev": [
            *EVALUATE,
            *HUB,
            *SERVE,
            *WANDB,
            "build",
            "ctranslate2",
            "deepl",
            "httpx",
            "import-linter",
            "libretranslatepy",
            "mypy",
            "peft",
            "playwright",
            "pytest",
            "pytest-xdist",
            "ruff",
            "setuptools>=70.1",
            "transformers>=5",
        ],
    },
    entry_points={
        "console_scripts": [
            f"fairseq-{name.replace('_', '-')} = fairseq.cli.main:ENTRY_POINTS.{name}" for name in COMMANDS
        ]
    },
)
