"""vLLM's weight transfer back end `treadle`. Naming `Extension` on the command line has each worker import this."""

from typing import Any

import treadle_bucket
from vllm.distributed.weight_transfer.base import WeightTransferEngine
from vllm.distributed.weight_transfer.factory import WeightTransferEngineFactory
from vllm.model_executor.model_loader.reload import finish_reload, start_reload


class Extension:
    pass


class FromStaging(WeightTransferEngine):  # type: ignore[misc]
    def start_weight_update(self) -> None:
        start_reload(self.model)

    def update_weights(self, update_info: dict[str, Any]) -> None:
        self.receive_weights(update_info)

    def receive_weights(self, update_info: dict[str, Any]) -> None:
        self.model.load_weights(list(treadle_bucket.tensors(update_info)))

    def finish_weight_update(self) -> None:
        finish_reload(self.model, self.model_config, self.device)

    def init_transfer_engine(self, init_info: Any) -> None:
        pass

    def shutdown(self) -> None:
        pass


WeightTransferEngineFactory.register_engine("treadle", FromStaging)
