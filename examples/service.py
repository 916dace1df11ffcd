"""An HTTP service that turns pictures and raw camera frames into a detector's input, as a .npy file.

python examples/service.py [--port 8000] [--model microsoft/resnet-50]

With a model it also classifies pictures, in batches of whatever requests are waiting.
"""

import argparse
import asyncio
import io
from contextlib import AsyncExitStack, asynccontextmanager, suppress
from typing import Annotated

import numpy as np
import uvicorn
from fastapi import Depends, FastAPI, HTTPException, Query, Request, Response
from fastapi.responses import JSONResponse
from PIL import Image
from starlette.requests import ClientDisconnect

import clflow

FORMATS = ["JPEG", "PNG", "WEBP"]
MAX_BYTES = 32 << 20
MAX_PIXELS = 50_000_000
UPLOAD_SECONDS = 30


def load_classifier(name):
    """A Hugging Face model's own preprocessing, and a function that gives the five best labels for each of a batch."""
    import torch
    import transformers

    pipeline = clflow.Pipeline.from_huggingface(transformers.AutoImageProcessor.from_pretrained(name))
    model = transformers.AutoModelForImageClassification.from_pretrained(name)
    model.to("cuda" if torch.cuda.is_available() else "cpu")

    @torch.inference_mode()
    def classify(batch):
        scores = model(batch.torch()["pixel_values"].to(model.device)).logits.softmax(-1)
        best, labels = scores.topk(min(5, scores.shape[1])), model.config.id2label
        rows = zip(best.indices.tolist(), best.values.tolist())
        return [[{"label": labels[at], "score": score} for at, score in zip(*row)] for row in rows]

    return pipeline, classify


@asynccontextmanager
async def lifespan(app):
    async with clflow.Engine() as engine, AsyncExitStack() as stack:
        # Build the kernels now, so that the first client does not wait for them.
        await engine.prepare("letterbox", Image.new("RGB", (1920, 1080)))
        await engine.prepare("camera_nv12", clflow.Frame(bytes(1620 * 1920), height=1080, width=1920))
        app.state.engine = engine
        if app.state.model:
            pipeline, model = load_classifier(app.state.model)
            await engine.prepare(pipeline, Image.new("RGB", (1920, 1080)))
            app.state.batcher = await stack.enter_async_context(engine.batcher(pipeline, model, batch=16, max_queue=64))
        yield


app = FastAPI(lifespan=lifespan)
app.state.places = asyncio.Semaphore(128)
app.state.model = app.state.batcher = None


async def upload(request: Request):
    """The request's body. The engine queues without bound, so this is where overload is turned away."""
    if app.state.places.locked():
        raise clflow.Overloaded("too many requests are waiting")
    if "content-length" not in request.headers or "transfer-encoding" in request.headers:
        raise HTTPException(411, "send a Content-Length")
    if (size := int(request.headers["content-length"])) > MAX_BYTES:
        raise HTTPException(413, f"send at most {MAX_BYTES:,} bytes")
    async with app.state.places:
        body, filled = app.state.engine.empty(size, "uint8"), 0  # the device reads this with no staging copy
        try:
            async with asyncio.timeout(UPLOAD_SECONDS):
                async for chunk in request.stream():
                    body[filled : filled + len(chunk)] = np.frombuffer(chunk, np.uint8)
                    filled += len(chunk)
        except (ClientDisconnect, TimeoutError):
            raise HTTPException(408, "the upload did not finish") from None
        yield body


Body = Annotated[np.ndarray, Depends(upload)]
Side = Annotated[int, Query(gt=0)]


@asynccontextmanager
async def picture(body):
    """The file's bytes. A file that then turns out to be damaged is the client's fault too."""
    data, refusal = body.tobytes(), HTTPException(415, "send a whole JPEG, PNG or WebP file")
    try:
        await asyncio.to_thread(check_header, data)
    except (OSError, ValueError):
        raise refusal from None
    try:
        yield data
    except clflow.InputError:
        raise refusal from None


@app.post("/image")
async def image(body: Body):
    async with picture(body) as data:
        return npy(await app.state.engine.run("letterbox", data))


@app.post("/classify")
async def classify(body: Body):
    if app.state.batcher is None:
        raise HTTPException(404, "start the service with --model")
    async with picture(body) as data:
        return await app.state.batcher.submit(data)


@app.post("/nv12")
async def nv12(body: Body, height: Side, width: Side):
    # A Frame may lie in a larger buffer, but here more bytes mean that the sizes are wrong.
    if len(body) > (size := (height + (height + 1) // 2) * (width + width % 2)):
        raise HTTPException(422, f"a frame of {height}x{width} has only {size:,} bytes")
    return npy(await app.state.engine.run("camera_nv12", clflow.Frame(body, height=height, width=width)))


@app.exception_handler(clflow.InputError)
async def bad_input(request, error):
    return JSONResponse({"detail": str(error)}, 422)


@app.exception_handler(clflow.Overloaded)
async def overloaded(request, error):
    return JSONResponse({"detail": str(error)}, 503, headers={"Retry-After": "1"})


def check_header(data):
    """clflow takes more formats, and more pixels, than a service should accept from strangers."""
    with suppress(Image.DecompressionBombError), Image.open(io.BytesIO(data), formats=FORMATS) as picture:
        if picture.width * picture.height <= MAX_PIXELS:
            return
    raise HTTPException(413, f"send at most {MAX_PIXELS:,} pixels")


def npy(result):
    file = io.BytesIO()
    np.save(file, result["tensor"])
    return Response(file.getvalue(), media_type="application/octet-stream")


def main():
    parser = argparse.ArgumentParser(description=__doc__.splitlines()[0])
    parser.add_argument("--host", default="127.0.0.1")
    parser.add_argument("--port", type=int, default=8000)
    parser.add_argument("--max-requests", type=int, default=128, help="requests held at once; the rest get 503")
    parser.add_argument("--model", help="an image classifier for /classify: a name on the Hub, or a folder")
    args = parser.parse_args()
    app.state.model = args.model
    app.state.places = asyncio.Semaphore(args.max_requests)
    uvicorn.run(app, host=args.host, port=args.port, access_log=False)


if __name__ == "__main__":
    main()
