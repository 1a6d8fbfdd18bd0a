"""Await TensorRT from asyncio or trio, with every allocation and callback on record."""
