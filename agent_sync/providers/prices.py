"""What a call costs, by the prices that the genai-prices package ships. Nothing is fetched."""

from __future__ import annotations

from agent_sync.errors import missing_extra
from agent_sync.messages import Usage

try:
    import genai_prices
except ImportError as error:
    raise missing_extra("cost", "Limits(max_cost=)") from error

_VENDORS = {
    "langchain": None,
    "openai-chat": "openai",
    "bedrock": "aws",
    "gemini": "google",
    "vertex": "google",
    "xai": "x-ai",
}


def price(usage: Usage, provider: str, model: str) -> float:
    """US dollars. A model with no known price is an error, never free."""
    counts = genai_prices.Usage(
        input_tokens=usage.input_tokens,
        output_tokens=usage.output_tokens,
        cache_read_tokens=usage.cache_read_tokens,
        cache_write_tokens=usage.cache_write_tokens,
    )
    try:
        vendor = _VENDORS.get(provider, provider)  # with None, the model's name decides
        return float(genai_prices.calc_price(counts, model.removeprefix("models/"), provider_id=vendor).total_price)
    except LookupError:
        raise ValueError(
            f"No price is known for {provider}:{model}; upgrade genai-prices, or use max_output_tokens for max_cost."
        ) from None
