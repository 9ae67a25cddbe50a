"""The usual spellings of keys and roles, as `plain_key` gives them. Of several that a record has, the first is read."""

from functools import lru_cache

MESSAGES = ("messages", "conversations", "conversation", "dialog", "dialogue", "chat", "contents")
SYSTEM = ("system", "systemprompt", "systeminstruction", "systemmessage", "instructions")
PROMPT = ("instruction", "prompt", "question", "query", "input", "inputs", "inputtext", "textinput", "human", "user")
ANSWER = ("output", "completion", "response", "answer", "target", "targets", "outputtext", "assistant", "bot")
REASONING = ("reasoningcontent", "thinking", "reasoning")
TOOLS = ("tools", "functions", "toolconfig")
CHOSEN = ("chosen", "chosenmessages", "chosenresponse", "preferredoutput")
REJECTED = ("rejected", "rejectedmessages", "rejectedresponse", "nonpreferredoutput")
# The keys that stop a record from being read as one to imitate.
PREFERENCE = ("rejected", "rejectedresponse", "nonpreferredoutput", "chosen", "chosenmessages")
LABEL = ("label", "ktotag")
MEDIA = ("images", "image", "videos", "video", "audios", "audio", "rejectedimages")
WEIGHTS = ("lossweight", "weight", "lossscale", "sampleweight")

# For each name of --column, the keys that are read without it.
KEYS_OF_COLUMN = {
    "messages": MESSAGES,
    "system": SYSTEM,
    "prompt": PROMPT,
    "reasoning": REASONING,
    "completion": ANSWER,
    "tools": TOOLS,
    "weight": WEIGHTS,
    "text": ("text",),
    "chosen": CHOSEN,
    "rejected": REJECTED,
    "label": LABEL,
}

ROLE = ("role", "from", "speaker")
CONTENT = ("content", "value", "text", "parts", "message")
CALL_ID = ("callid", "toolcallid", "tooluseid", "id")

CALL = "call"  # ShareGPT's function_call: an assistant message whose text is the call
ROLE_OF = {
    **dict.fromkeys(("system", "developer"), "system"),
    **dict.fromkeys(("user", "human", "prompter"), "user"),
    **dict.fromkeys(("assistant", "gpt", "chatgpt", "chatbot", "bot", "model", "ai"), "assistant"),
    **dict.fromkeys(("tool", "function", "observation", "ipython", "environment"), "tool"),
    **dict.fromkeys(("toolresponse", "toolresult", "functionresponse"), "tool"),
    **dict.fromkeys(("functioncall", "toolcall"), CALL),
}
ASKING = ("system", "user")  # the roles that may stand before any answer


@lru_cache(1024)
def plain_key(key: str) -> str:
    return key.lower().replace("_", "").replace("-", "").replace(" ", "")
