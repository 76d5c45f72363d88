"""Asks for a turn through the official SDK."""

from openai.lib.streaming.chat import ChatCompletionStreamState


def ask(client, messages, *, stream, **options):
    """One completion. The SDK's own helper puts a streamed one together, as it would for an agent."""
    request = {"model": "any", "messages": messages, **options}
    if not stream:
        return client.chat.completions.create(**request)
    state = ChatCompletionStreamState()
    for chunk in client.chat.completions.create(
        **request, stream=True, stream_options={"include_usage": True}
    ):
        state.handle_chunk(chunk)
    return state.current_completion_snapshot


def user(text):
    return {"role": "user", "content": text}
