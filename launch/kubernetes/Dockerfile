# From the root of the checkout:
#   docker build --file launch/kubernetes/Dockerfile --tag torchest:0.2.0 .
FROM python:3.12-slim

# In a layer of its own, as it is most of the image and seldom changes.
ARG TORCH=torch==2.13.0
RUN pip install --no-cache-dir "$TORCH"

# The C extension is optional to pip, so the import below fails the build if it is missing.
COPY setup.py setup.cfg README.md /source/
COPY torchest /source/torchest
RUN apt-get update \
 && apt-get install --yes --no-install-recommends gcc libc6-dev \
 && pip install --no-cache-dir "/source[data,examples]" \
 && apt-get purge --yes --auto-remove gcc libc6-dev \
 && rm -rf /var/lib/apt/lists/*
RUN python -c "import torchest.core.native._loops"

# Copy your own job file and model here.
WORKDIR /job
COPY configs /job/

RUN useradd --uid 1000 --create-home trainer
USER 1000
ENV PYTHONUNBUFFERED=1
ENTRYPOINT ["torchest"]
