"""What routes say of themselves in the OpenAPI document, beyond what FastAPI can see."""

from typing import Any

from gpujobs.core.wire.answer import Media
from gpujobs_service.http.errors import MEDIA_TYPE

BYTES = {"type": "string", "format": "binary"}
BINARY = {"schema": BYTES}


def described(**descriptions: str) -> dict[int | str, dict[str, Any]]:
    """OpenAPI responses, from keywords such as `status_404`."""
    content = {MEDIA_TYPE: {"schema": {"$ref": "#/components/schemas/Problem"}}}
    return {
        key.removeprefix("status_"): {"description": text, "content": content} for key, text in descriptions.items()
    }


def tensor_responses() -> dict[int | str, dict[str, Any]]:
    as_json = {"schema": {"type": "object", "description": "With `dtype`, `shape`, and `data` or `base64`."}}
    content = {Media.NPY: BINARY, Media.JSON: as_json, Media.RAW: BINARY}
    return {200: {"description": "The values. `Accept` chooses the format.", "content": content}} | described(
        status_406=".npy lacks bfloat16.",
        status_413="Too many for lists.",
        status_422="No such encoding.",
        status_429="Other requests hold the memory.",
    )


def json_body(schema: str, example: Any, **others: Any) -> dict[str, Any]:
    """Routes read their own bodies, so FastAPI has to be told of them."""
    content = {Media.JSON: {"schema": {"$ref": f"#/components/schemas/{schema}"}, "example": example}, **others}
    return {"requestBody": {"required": True, "content": content}}


BAD_BODY = described(
    status_408="The body stopped arriving.",
    status_429="Other requests hold the memory.",
    status_400="The body cannot be parsed.",
    status_413="It is past a limit.",
    status_415="The body's type is not one of these.",
)
