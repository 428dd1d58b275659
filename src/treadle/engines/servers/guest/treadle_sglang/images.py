"""Takes the pixel values, token ranges and M-RoPE positions of a request as they are, and tokenises nothing."""
# mypy: disable-error-code=import-not-found

import asyncio
import base64
import json
from typing import Any

import safetensors.torch
import torch
from sglang.srt.managers.req_types import MultimodalDataItem, MultimodalProcessorOutput
from sglang.srt.multimodal.modality import Modality
from sglang.srt.multimodal.processors import qwen_vl


class AsGiven(qwen_vl.QwenVLImageProcessor):  # type: ignore[misc]
    async def process_mm_data_async(self, image_data: list[str], input_text: list[int], **_: Any) -> Any:
        layout = json.loads(image_data[0])
        images = zip(layout["images"], image_data[1:], strict=True)
        items = await asyncio.to_thread(lambda: [_item(tensors, *place) for place, tensors in images])
        positions = torch.tensor(layout["positions"])
        return MultimodalProcessorOutput(
            input_ids=input_text,
            padded_input_ids=MultimodalProcessorOutput.build_padded_input_ids(input_text, items),
            mm_items=self._prepare_mm_items_for_transport(items),
            im_token_id=self.hf_config.image_token_id,
            mrope_positions=positions,
            mrope_position_delta=(positions.max() + 1 - len(input_text)).view(1, 1),
        )


def _item(tensors: str, key: str, first: int, last: int) -> Any:
    inputs = safetensors.torch.load(base64.b64decode(tensors))
    pixels = inputs.pop("pixel_values")
    item = MultimodalDataItem(
        modality=Modality.IMAGE, feature=pixels, offsets=[(first, last)], model_specific_data=inputs
    )
    item.set_identity(bytes.fromhex(key))  # The prefix cache and the cache of features both go by this.
    return item
