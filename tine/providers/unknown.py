"""Tells a model call in a format that tine cannot read from any other POST."""

import re
from typing import Any

_MODEL_FIELDS = ("model", "model_id", "modelId")
_PROMPT_FIELDS = ("messages", "prompt", "input", "inputs", "contents", "inputText", "instances", "chat_history")
_LIMITS = ("max_tokens", "max_new_tokens", "max_output_tokens", "max_gen_len", "maxTokens", "n_predict")
_MODEL_IN_PATH = re.compile(r"/(models?|deployments)/.+[/:](invoke|converse|generat|\w*[pP]redict|\w*completions)")
# By its path, the field that a request to start a batch has.
_BATCHES = {
    "/messages/batches": "requests",
    "/batches": "input_file_id",
    "/batch/jobs": "model",
    ":batchGenerateContent": "batch",
    "/batchPredictionJobs": "model",
    "/model-invocation-job": "modelId",
}
_NO_ANSWER = re.compile(r"embed|moderations|rerank|tokens$|tokenize", re.IGNORECASE)


def looks_like_a_model_call(path: str, request: Any) -> bool:
    """Return whether a request starts a batch, or has a prompt and either names a model or limits its answer."""
    if not isinstance(request, dict) or _NO_ANSWER.search(path):
        return False
    if any(path.endswith(ending) and field in request for ending, field in _BATCHES.items()):
        return True
    settings = [*request, *(request["parameters"] if isinstance(request.get("parameters"), dict) else ())]
    names = [*_MODEL_FIELDS, "agent"] if path.endswith("/interactions") else _MODEL_FIELDS
    names_model = any(isinstance(request.get(name), str) for name in names) or _MODEL_IN_PATH.search(path)
    has_prompt = any(request.get(name) for name in _PROMPT_FIELDS) or (path.endswith("/chat") and "message" in request)
    return has_prompt and bool(names_model or any(name in _LIMITS for name in settings))
