"""Debug Adapter Protocol framing, and an asyncio channel that speaks it."""
