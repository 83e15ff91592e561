"""A user's DeepSpeed JSON. Each key is turned into kgdist's own setting, passed on, or refused by name."""

from dataclasses import dataclass, field, replace
from pathlib import Path
from typing import Any

import msgspec

from kgdist.config import TrainConfig
from kgdist.errors import KgdistError

_PASSED_ON = (
    "comms_logger",
    "csv_monitor",
    "dump_state",
    "flops_profiler",
    "memory_breakdown",
    "prescale_gradients",
    "scheduler",
    "steps_per_print",
    "tensorboard",
    "wall_clock_breakdown",
    "wandb",
    "zero_allow_untested_optimizer",
)
_RENAMED = {
    "train_batch_size": "train.batch_size",
    "gradient_accumulation_steps": "train.accumulation",
    "gradient_clipping": "train.clip_norm",
}
_ADAM = {
    "lr": "train.learning_rate",
    "betas": "train.betas",
    "eps": "train.epsilon",
    "weight_decay": "train.weight_decay",
}
_ZERO = (
    "stage",
    "allgather_bucket_size",
    "allgather_partitions",
    "contiguous_gradients",
    "overlap_comm",
    "reduce_bucket_size",
    "reduce_scatter",
    "round_robin_gradients",
)
_ZERO_3 = (
    "stage3_max_live_parameters",
    "stage3_max_reuse_distance",
    "stage3_model_persistence_threshold",
    "stage3_param_persistence_threshold",
    "stage3_prefetch_bucket_size",
    "sub_group_size",
)
_OFFLOADS = ("offload_optimizer", "offload_param")
_NEEDLESS = "stage3_gather_16bit_weights_on_model_save"  # in most people's files; the export is always whole
_DTYPES = {"bfloat16": "bf16", "bf16": "bf16", "float16": "fp16", "fp16": "fp16", "half": "fp16", "bfp16": "bf16"}


@dataclass
class DeepSpeedFile:
    settings: dict[str, Any] = field(default_factory=dict)  # a layer of kgdist's config
    passed_on: dict[str, Any] = field(default_factory=dict)
    loss_scaling: dict[str, Any] = field(default_factory=dict)  # fp16's
    zero: dict[str, Any] = field(default_factory=dict)  # its `zero_optimization`
    exchange_precision: str = "fp32"
    path: str = ""

    @property
    def zero_stage(self) -> int:
        return self.zero.get("stage", 0)

    @property
    def offloaded(self) -> list[str]:
        return [key for key in _OFFLOADS if key in self.zero]

    def for_deepspeed(self, train: TrainConfig) -> dict[str, Any]:
        """`passed_on`, with each "auto" of the scheduler taken from kgdist's settings, and any other left out."""
        known = {"warmup_max_lr": train.learning_rate, "cycle_max_lr": train.learning_rate, "warmup_min_lr": 0}
        known |= {
            "cycle_min_lr": 0,
            "warmup_num_steps": max(2, train.warmup_steps),
            "total_num_steps": train.steps or 0,
        }

        def settled(section: Any) -> Any:
            if not isinstance(section, dict):
                return section
            kept = {key: value for key, value in section.items() if value != "auto" or key in known}
            return {key: known[key] if value == "auto" else settled(value) for key, value in kept.items()}

        return settled(self.passed_on)

    @property
    def needs_plain_path(self) -> str:
        """Why a graph cannot do what the file asks, if it cannot."""
        scheduler = self.passed_on.get("scheduler", {})
        if scheduler.get("type") == "OneCycle" and scheduler.get("params", {}).get("cycle_momentum", True):
            return "the OneCycle scheduler changes Adam's betas, which a graph holds fixed"
        return (
            "the flops profiler cannot see into a graph"
            if self.passed_on.get("flops_profiler", {}).get("enabled")
            else ""
        )


def _without_auto(section: Any) -> dict[str, Any]:
    return {key: value for key, value in section.items() if value != "auto"}


def _optimizer(section: dict[str, Any]) -> dict[str, Any]:
    kind, parameters = str(section.get("type", "adam")).lower(), _without_auto(section.get("params", {}))
    if kind not in ("adam", "adamw", "sgd"):
        raise ValueError(f"optimizer.type {section['type']} is not supported; use Adam, AdamW or SGD")
    if unknown := sorted(set(parameters) - {*_ADAM, "torch_adam"}):
        raise ValueError(f"optimizer.params.{unknown[0]} is not supported; use {', '.join(_ADAM)}")
    settings = {_ADAM[key]: value for key, value in parameters.items() if key in _ADAM}
    return settings | ({"train.optimizer": "sgd"} if kind == "sgd" else {})


def _loss_scaling(section: dict[str, Any]) -> dict[str, Any]:
    if section.get("loss_scale"):
        raise ValueError("fp16.loss_scale must be 0: the scale is dynamic, starting from fp16.initial_scale_power")
    return {
        "scale": 2.0 ** section.get("initial_scale_power", 16),
        "growth_interval": section.get("loss_scale_window", 1000),
    }


def _offload(key: str, value: Any, stage: int) -> dict[str, Any]:
    if key not in _OFFLOADS or stage != 3:
        raise ValueError(f"zero_optimization.{key}: kgdist offloads at stage 3, with {' and '.join(_OFFLOADS)}")
    if value["device"] != "cpu":
        raise ValueError(f"zero_optimization.{key}.device is {value['device']}, but kgdist offloads only to cpu")
    if unknown := sorted(set(value) - {"device", "pin_memory"}):
        raise ValueError(f"zero_optimization.{key}.{unknown[0]} is not supported; use device, pin_memory")
    return _without_auto(value)


def _zero(section: dict[str, Any]) -> dict[str, Any]:
    if (stage := section.get("stage", 0)) not in (0, 1, 2, 3):
        raise ValueError(f"zero_optimization.stage is {stage}, but ZeRO's stages are 0, 1, 2 and 3")
    known = _ZERO + _ZERO_3 if stage == 3 else _ZERO
    result = {key: value for key, value in section.items() if key in known}
    for key, value in section.items():
        if "offload" in key:
            if value and (not isinstance(value, dict) or value.get("device", "none") != "none"):
                result[key] = _offload(key, value, stage)
        elif stage and key not in (*known, _NEEDLESS):
            raise ValueError(f"zero_optimization.{key} is not supported at stage {stage}; use {', '.join(known)}")
    return result


def _translate(document: dict[str, Any], ranks: int) -> DeepSpeedFile:
    result, precisions = DeepSpeedFile(), {}
    for key, value in document.items():
        if key in _PASSED_ON:
            result.passed_on[key] = dict(value) if key in ("scheduler", "flops_profiler") else value
        elif key in _RENAMED:
            result.settings[_RENAMED[key]] = value
        elif key == "communication_data_type":
            if value not in (*_DTYPES, "fp32"):
                raise ValueError(f"communication_data_type {value} is not fp32, bf16 or fp16")
            result.exchange_precision = _DTYPES.get(value, value)
        elif key == "optimizer":
            result.settings |= _optimizer(value)
        elif key in ("bf16", "bfloat16", "fp16", "torch_autocast"):
            section = _without_auto(value)
            dtype = str(section.get("dtype", "bf16")).removeprefix("torch.") if key == "torch_autocast" else key
            if dtype not in _DTYPES:
                raise ValueError(f"torch_autocast.dtype {dtype} is not bfloat16 or float16")
            if section.get("enabled") is False:
                result.settings["train.precision"] = "fp32"  # unless another section is enabled
            elif section.get("enabled"):
                precisions[_DTYPES[dtype]] = key
                result.loss_scaling = _loss_scaling(section) if key == "fp16" else {}
        elif key == "zero_optimization":
            result.zero = _zero(_without_auto(value))
        elif key == "activation_checkpointing":
            result.settings["train.activation_checkpointing"] = bool(value)
        elif key != "train_micro_batch_size_per_gpu":
            raise ValueError(
                f"the key {key} is unknown or cannot work with kgdist; docs/training.md lists those that do"
            )
    if len(precisions) > 1:
        raise ValueError(f"{' and '.join(precisions.values())} are both enabled")
    if precisions:
        result.settings["train.precision"] = next(iter(precisions))

    if micro := document.get("train_micro_batch_size_per_gpu"):
        total = document.get("train_batch_size")
        accumulation = document.get("gradient_accumulation_steps") or max(1, (total or 0) // (micro * ranks))
        if total not in (None, micro * accumulation * ranks):
            raise ValueError(
                f"train_batch_size ({total}) is not train_micro_batch_size_per_gpu ({micro}) "
                f"x gradient_accumulation_steps ({accumulation}) x ranks ({ranks})"
            )
        result.settings |= {"train.batch_size": micro * accumulation * ranks, "train.accumulation": accumulation}
    return result


def read_deepspeed_file(path: str, ranks: int) -> DeepSpeedFile:
    if not path:
        return DeepSpeedFile()
    try:
        document = msgspec.json.decode(Path(path).read_text("utf-8-sig"), type=dict)
        return replace(_translate(_without_auto(document), ranks), path=str(path))
    except (ValueError, msgspec.DecodeError) as error:
        raise KgdistError(f"{path}: {error}") from None
    except (TypeError, AttributeError) as error:
        raise KgdistError(f"{path}: a value has the wrong type ({error})") from None
