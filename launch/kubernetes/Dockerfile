# From the root of the checkout:
#   docker build --file launch/kubernetes/Dockerfile --tag torchest:0.2.0 .
FROM python:3.12-slim

# In a layer of its own, as it is most of the image and seldom changes.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

COPY setup.py setup.cfg README.md /source/
COPY torchest /source/torchest
RUN pip install --no-cache-dir "/source[data,examples]"

# Copy your own job file and model here.
WORKDIR /job
COPY configs /job/

RUN useradd --uid 1000 --create-home trainer
USER 1000
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["torchest"]
