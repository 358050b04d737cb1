"""Every change that the import hook makes to ESPnet."""

import sys
from collections.abc import Callable, Mapping
from contextvars import ContextVar
from functools import partial
from importlib.util import find_spec
from pathlib import Path
from pkgutil import resolve_name
from threading import RLock
from types import ModuleType
from typing import Any

from prob_sparse_conformer.hosts.adapter import Patch, ToolkitAdapter
from prob_sparse_conformer.hosts.patching import (
    check_safely,
    is_converted,
    make_unsupported_error,
    wrap,
)
from prob_sparse_conformer.models.registry import (
    CONFORMER,
    ENCODER_SPECS,
    EncoderSpec,
    has_layer_type,
    requests_plugin,
)

TASKS = ("asr", "cls", "diar", "mt", "s2st", "s2t", "s2t_ctc", "slu", "ssl", "st")
OTHER_ENCODERS = ("branchformer", "e_branchformer_ctc", "contextual_block_conformer", "hubert")
# The methods in which ESPnet imports the transducer loss, by their modules.
LOSS_IMPORTERS = {
    "espnet2.asr.espnet_model": ("ESPnetASRModel", "__init__"),
    "espnet2.slu.espnet_model": ("ESPnetSLUModel", "__init__"),
    "espnet2.st.espnet_model": ("ESPnetSTModel", "__init__"),
    "espnet2.asr_transducer.espnet_transducer_model": (
        "ESPnetASRTransducerModel",
        "_calc_transducer_loss",
    ),
}
LOSS_PACKAGE = "warprnnt_pytorch"
# The methods of `Speech2Text` that take audio, and the function in `speech2text` that serves each.
DECODING_METHODS = {"__call__": "decode_recording", "batch_decode": "decode_batch"}

loss_lock = RLock()  # guards our entry in `sys.modules`
# The `encoder` and `encoder_conf` that were passed to the `Speech2Text` under construction.
config_overrides: ContextVar[dict[str, Any] | None] = ContextVar("config_overrides", default=None)


class ESPnetAdapter(ToolkitAdapter):
    name = "espnet"
    package = "espnet2"
    tested_versions = ("202412", "202611")
    unsupported_encoders = (
        "BranchformerEncoder",
        "ContextualBlockConformerEncoder",
        "EBranchformerCTCEncoder",
        "FairseqHubertPretrainEncoder",
    )

    def declare_patches(self) -> dict[str, Patch]:
        return {
            **{f"espnet2.tasks.{task}": self.register_encoders for task in TASKS},
            "espnet3.systems.esp2_asr.task": self.register_encoders,
            **{
                f"espnet2.asr.encoder.{name}_encoder": self.guard_encoder for name in OTHER_ENCODERS
            },
            "espnet2.asr_transducer.encoder.encoder": self.guard_transducer_task,
            **dict.fromkeys(LOSS_IMPORTERS, self.provide_transducer_loss),
            "espnet2.tasks.abs_task": self.wrap_model_loading,
            "espnet2.bin.asr_inference": self.wrap_speech2text,
            "espnet2.bin.s2t_inference": self.add_encoder_keywords,
            "espnet2.bin.st_inference": self.add_encoder_keywords,
        }

    def register_encoders(self, module: ModuleType) -> None:
        """A task may have more registries than `encoder_choices`, as `st` has for text encoders."""
        registry_class = type(module.encoder_choices)
        for registry in [x for x in vars(module).values() if isinstance(x, registry_class)]:
            class_names = {getattr(x, "__name__", None) for x in registry.classes.values()}
            for spec in (spec for spec in ENCODER_SPECS if not spec.is_funasr_only):
                # One that may have no stock class in ESPnet is offered wherever the Conformer is.
                if (spec if spec.layer_type_key else CONFORMER).stock_class in class_names:
                    registry.classes[spec.name] = self.make_lazy_class(spec)

    def make_lazy_class(self, spec: EncoderSpec) -> type:
        resolve_class = partial(self.resolve, f"hosts.espnet.encoder:ESPnet{spec.stock_class}")

        class LazyEncoder:
            """ESPnet's registries hold only classes. This one imports and builds our encoder."""

            def __new__(cls, input_size: int, **encoder_conf: Any) -> Any:
                return resolve_class()(input_size, **encoder_conf)

        return LazyEncoder

    def guard_encoder(self, module: ModuleType) -> None:
        self.reject_layer_type(vars(module).values())

    def guard_transducer_task(self, module: ModuleType) -> None:
        """The asr_transducer task's encoder ignores any unknown key, at any depth."""

        def contains_layer_type(conf: object) -> bool:
            if isinstance(conf, Mapping):
                return has_layer_type(conf) or contains_layer_type(list(conf.values()))
            return isinstance(conf, list) and any(map(contains_layer_type, conf))

        @wrap(module.Encoder, "__init__")
        def construct(stock: Callable[..., None], /, *args: Any, **conf: Any) -> None:
            if contains_layer_type([*args, conf]):
                advice = f"use the asr task with `encoder: {CONFORMER.name}`, `decoder: transducer`"
                raise make_unsupported_error("ESPnet's asr_transducer task", advice)
            stock(*args, **conf)

    def provide_transducer_loss(self, module: ModuleType) -> None:
        """Where `LOSS_PACKAGE` is absent, it is importable only while ESPnet's method runs."""
        class_name, method_name = LOSS_IMPORTERS[module.__name__]

        def get_attribute(name: str) -> object:
            if name != "RNNTLoss":
                raise AttributeError(name)
            return resolve_name("prob_sparse_conformer.hosts.transducer_loss:RNNTLoss")

        @wrap(getattr(module, class_name), method_name)
        def call(stock: Callable[..., Any], /, *args: Any, **kwargs: Any) -> Any:
            with loss_lock:
                if LOSS_PACKAGE not in sys.modules and find_spec(LOSS_PACKAGE) is None:
                    sys.modules[LOSS_PACKAGE] = substitute = ModuleType(LOSS_PACKAGE)
                    vars(substitute).update(__getattr__=get_attribute)
                    try:
                        return stock(*args, **kwargs)
                    finally:
                        del sys.modules[LOSS_PACKAGE]
            return stock(*args, **kwargs)

    def wrap_model_loading(self, module: ModuleType) -> None:
        @wrap(module.AbsTask, "build_model_from_file")
        def build(stock: Callable[..., Any], task: type, /, *args: Any, **kwargs: Any) -> Any:
            paths = dict(zip(("config_file", "model_file"), args, strict=False)) | kwargs
            config_file, model_file = paths.get("config_file"), paths.get("model_file")
            overrides, path = config_overrides.get(), config_file or model_file or ""
            config_overrides.set(None)  # the next model to be built is the language model
            if overrides or check_safely(lambda: is_converted(Path(path).parent)):
                build_with_overrides = self.resolve("hosts.espnet.loading:build_with_overrides")
                stock = partial(build_with_overrides, stock, overrides or {})
            built = stock(task, *args, **kwargs)
            if check_safely(
                lambda: requests_plugin(vars(built[1])) or self.has_sparse_encoder(built[0])
            ):
                self.resolve("hosts.espnet.loading:finalize_model")(built[0], model_file)
                # `python -m` defines a second `Speech2Text`, in a module that no import loads.
                main = sys.modules["__main__"]
                if Path(getattr(main, "__file__", None) or "").match(
                    "espnet2/bin/asr_inference.py"
                ):
                    self.route_decoding(main.Speech2Text)
            return built

    def add_encoder_keywords(self, module: ModuleType) -> None:
        """`from_pretrained` forwards its keywords, so it accepts these too."""

        @wrap(module.Speech2Text, "__init__")
        def construct(stock: Callable[..., None], /, *args: Any, **kwargs: Any) -> None:
            keywords = {name: kwargs.pop(name, None) for name in ("encoder", "encoder_conf")}
            token = config_overrides.set({k: v for k, v in keywords.items() if v is not None})
            try:
                stock(*args, **kwargs)
            finally:
                config_overrides.reset(token)

    def wrap_speech2text(self, module: ModuleType) -> None:
        self.add_encoder_keywords(module)
        self.route_decoding(module.Speech2Text)

        @wrap(module.Speech2Text, "__init__")
        def construct(stock: Callable[..., None], instance: Any, /, *args: Any, **kw: Any) -> None:
            stock(instance, *args, **kw)
            self.prepare_speech2text(instance)

    def route_decoding(self, speech2text_class: type) -> None:
        """Python looks `__call__` up on the class, so the class is wrapped, not the instance."""

        def route(stock: Callable[..., Any], instance: Any, /, *args: Any, **kwargs: Any) -> Any:
            if not self.prepare_speech2text(instance):
                return stock(instance, *args, **kwargs)
            decode = self.resolve(f"hosts.espnet.speech2text:{DECODING_METHODS[stock.__name__]}")
            return decode(stock, instance, *args, **kwargs)

        for name in DECODING_METHODS:
            if hasattr(speech2text_class, name):  # ESPnet 202412 has no `batch_decode`
                wrap(speech2text_class, name)(route)

    def prepare_speech2text(self, instance: Any) -> bool:
        """Whether `instance` has our encoder. If so, the first call prepares it for decoding."""
        is_prepared = hasattr(instance, "is_prob_sparse")
        if not is_prepared and check_safely(lambda: self.has_sparse_encoder(instance.asr_model)):
            self.resolve("hosts.espnet.speech2text:prepare_instance")(instance)
            instance.is_prob_sparse = is_prepared = True
        return is_prepared


adapter = ESPnetAdapter()
