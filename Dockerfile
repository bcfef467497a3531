# Fedloom with its chaincode built, and the tools of Fabric's official release. docker-compose.yml uses it.
FROM golang:1.26 AS go

FROM python:3.13-slim
COPY --from=go /usr/local/go /usr/local/go
ENV PATH=/usr/local/go/bin:$PATH
COPY . /src
RUN pip install --no-cache-dir /src && fedloom network install && fedloom doctor
ENTRYPOINT ["fedloom"]
