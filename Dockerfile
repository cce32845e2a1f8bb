# docs/deployment.md says how to build and run this.
FROM python:3.11-slim

# Empty gives pip's usual PyTorch, which runs on CUDA or the CPU. PyTorch's CPU index gives a smaller image.
ARG TORCH_INDEX=""

# For `iff-fcu server`.
RUN apt-get update && apt-get install -y --no-install-recommends nginx-light && rm -rf /var/lib/apt/lists/*

RUN python -m venv /opt/iff-fcu
ENV PATH=/opt/iff-fcu/bin:$PATH
RUN pip install --no-cache-dir ${TORCH_INDEX:+--index-url "$TORCH_INDEX"} torch torchvision

COPY . /usr/src/iff-fcu
RUN pip install --no-cache-dir '/usr/src/iff-fcu[monai]'

RUN useradd --create-home --uid 1000 app && install -d -o app -g app /home/app/runs /home/app/.cache
USER app
WORKDIR /home/app

ENTRYPOINT ["iff-fcu"]
CMD ["run"]
