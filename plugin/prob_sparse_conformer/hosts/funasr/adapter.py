"""Every change that the import hook makes to FunASR."""

from collections.abc import Callable, Mapping
from pathlib import Path
from pkgutil import resolve_name
from types import ModuleType
from typing import Any

from prob_sparse_conformer.hosts.adapter import Patch, ToolkitAdapter
from prob_sparse_conformer.hosts.patching import check_safely, is_converted, wrap
from prob_sparse_conformer.models import registry
from prob_sparse_conformer.models.registry import ENCODER_SPECS, has_layer_type, requests_plugin

# FunASR's registry, the name that we add to it, and the location of our class.
COMPONENTS = (
    *(
        ("encoder_classes", spec.name, f"hosts.encoders:FunASR{spec.stock_class}")
        for spec in ENCODER_SPECS
    ),
    ("model_classes", registry.MODEL_NAME, "hosts.funasr.model:ProbSparseModel"),
    ("tokenizer_classes", registry.TOKENIZER, "models.funasr.tokenizer:TokenListTokenizer"),
    ("frontend_classes", registry.LOG_MEL_FRONTEND, "features.log_mel:StoredLogMel"),
    ("frontend_classes", registry.PARAKEET_FRONTEND, "features.log_mel:ParakeetLogMel"),
    ("normalize_classes", registry.STANDARDIZE, "features.normalization:UtteranceMVN"),
    ("normalize_classes", registry.PARAKEET_NORMALIZE, "features.normalization:ParakeetMVN"),
)


class FunASRAdapter(ToolkitAdapter):
    name = package = "funasr"
    tested_versions = ("1.2.0", "1.4.30")
    unsupported_encoders = (
        "BranchformerEncoder",
        "ConformerChunkEncoder",
        "QwenAudioEncoder",
        "RWKVEncoder",
        "SenseVoiceEncoderSmall",
    )

    def declare_patches(self) -> dict[str, Patch]:
        return {
            "funasr.register": self.register_components,
            "funasr.auto.auto_model": self.wrap_auto_model,
            "funasr": self.guard_encoders,
        }

    def register_components(self, module: ModuleType) -> None:
        def make_lazy_factory(location: str) -> Callable[..., Any]:
            return lambda *args, **conf: self.resolve(location)(*args, **conf)

        for table, name, location in COMPONENTS:
            module.tables.register(table, name)(make_lazy_factory(location))
        omegaconf = resolve_name("omegaconf:OmegaConf")
        omegaconf.register_new_resolver("prob_sparse_device", get_training_device, replace=True)

    def guard_encoders(self, module: ModuleType) -> None:
        self.reject_layer_type(module.register.tables.encoder_classes.values())

    def wrap_auto_model(self, module: ModuleType) -> None:
        @wrap(module, "download_model")
        def download(stock: Callable[..., Any], /, *args: Any, **request: Any) -> Any:
            try:
                config = stock(*args, **request)
            except AssertionError:  # FunASR's, for a directory with no model.pt, names no file
                if check_safely(
                    lambda: names_plugin(request) or names_plugin(read_config(request))
                ):
                    self.resolve("hosts.funasr.auto_model:require_weights_in_directory")(request)
                raise
            if check_safely(lambda: names_plugin(config) or is_converted(config["model_path"])):
                self.resolve("hosts.funasr.auto_model:check_config")(config)
            return config

        @wrap(module.AutoModel, "build_model")
        def build(stock: Callable[..., Any], /, *args: Any, **request: Any) -> Any:
            if check_safely(lambda: "model_conf" in request and names_plugin(request)):
                self.resolve("hosts.funasr.auto_model:check_config")(request)  # it has no download
            built = stock(*args, **request)
            if check_safely(lambda: names_plugin(built[1]) or self.has_sparse_encoder(built[0])):
                self.resolve("hosts.funasr.auto_model:finalize_model")(*built, request)
            return built

        @wrap(module.AutoModel, "__init__")
        def construct(stock: Callable[..., None], auto: Any, /, *args: Any, **request: Any) -> None:
            stock(auto, *args, **request)
            if check_safely(lambda: self.has_sparse_encoder(auto.model)):
                self.resolve("hosts.funasr.generate:bind_methods")(auto, request)


def names_plugin(config: Mapping[str, Any]) -> bool:
    """It includes the sections in which FunASR would accept our layer type and ignore it."""
    return requests_plugin(config) or any(map(has_layer_type, (config, config.get("model_conf"))))


def read_config(request: Mapping[str, Any]) -> Any:
    return resolve_name("yaml:safe_load")(Path(request["model"], "config.yaml").read_bytes())


def get_training_device() -> str:
    """`${prob_sparse_device:}` in a config. FunASR's trainer selects CUDA even if there is none."""
    return "cuda" if resolve_name("torch.cuda:is_available")() else "cpu"


adapter = FunASRAdapter()
