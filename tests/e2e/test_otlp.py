"""Spans, read with OpenTelemetry's own schema."""

import base64
import gzip
import json
import time

import pytest
import requests
from google.protobuf import json_format
from opentelemetry.proto.collector.trace.v1.trace_service_pb2 import ExportTraceServiceRequest
from opentelemetry.proto.trace.v1.trace_pb2 import Span, Status

from harness import Reply

TRACE, CALLER = "4bf92f3577b34da6a3ce929d0e0e4736", "00f067aa0ba902b7"


def from_protobuf(body):
    request = ExportTraceServiceRequest.FromString(body)
    request.DiscardUnknownFields()
    assert request.ByteSize() == len(body)
    return request


def from_json(body):
    def with_ids_in_base64(fields):
        # The one place where OTLP's JSON is not protobuf's.
        for name in fields.keys() & {"traceId", "spanId", "parentSpanId"}:
            fields[name] = base64.b64encode(bytes.fromhex(fields[name])).decode()
        return fields

    fields = json.loads(body, object_hook=with_ids_in_base64)
    return json_format.ParseDict(fields, ExportTraceServiceRequest())


def values(attributes):
    return {it.key: getattr(it.value, it.value.WhichOneof("value")) for it in attributes}


@pytest.mark.parametrize(
    ("protocol", "content_type", "decode"),
    [("", "application/x-protobuf", from_protobuf), ("http/json", "application/json", from_json)],
)
def test_a_collector_reads_the_spans(protocol, content_type, decode, mock, tls_mock, seawall):
    collector = tls_mock
    collector.on("POST /otlp/v1/traces", Reply(503, headers={"retry-after": "0"}), Reply())
    mock.on("GET /*", Reply(503), Reply())
    proxy = seawall(
        {"upstreams": {"crm": mock.upstream}},
        env={
            "OTEL_EXPORTER_OTLP_ENDPOINT": f"{collector.url}/otlp/",
            "OTEL_EXPORTER_OTLP_CERTIFICATE": collector.upstream["tls"]["ca_file"],
            "OTEL_EXPORTER_OTLP_PROTOCOL": protocol,
            "OTEL_EXPORTER_OTLP_COMPRESSION": "gzip",
            "OTEL_EXPORTER_OTLP_HEADERS": "authorization=Basic%20YTpi==, x-team=shop",
            "OTEL_BSP_SCHEDULE_DELAY": "600000",
            "OTEL_SERVICE_NAME": "shop-sidecar",
            "OTEL_RESOURCE_ATTRIBUTES": "service.name=overruled,region=Z%C3%BCrich",
        },
    )
    began = time.time_ns()
    context = {"traceparent": f"00-{TRACE}-{CALLER}-01", "tracestate": "a=1"}
    requests.get(f"{proxy.url}/crm/users", headers=context).raise_for_status()
    assert proxy.stop() == 0

    refused, sent = collector.requests
    assert refused.body == sent.body
    assert sent.headers["content-type"] == content_type
    assert (sent.headers["authorization"], sent.headers["x-team"]) == ("Basic YTpi==", "shop")
    [batch] = decode(gzip.decompress(sent.body)).resource_spans
    resource = values(batch.resource.attributes)
    assert (resource["service.name"], resource["region"]) == ("shop-sidecar", "Zürich")
    assert batch.scope_spans[0].scope.name == "seawall"

    first, second, call = batch.scope_spans[0].spans
    assert (call.trace_id.hex(), call.parent_span_id.hex()) == (TRACE, CALLER)
    assert (call.name, call.kind, call.trace_state) == (
        "GET crm/default",
        Span.SPAN_KIND_SERVER,
        "a=1",
    )
    assert (first.parent_span_id, first.kind) == (call.span_id, Span.SPAN_KIND_CLIENT)
    assert first.status.code == Status.STATUS_CODE_ERROR
    assert second.status.code == Status.STATUS_CODE_UNSET
    assert values(first.attributes)["http.response.status_code"] == 503
    assert values(second.attributes)["server.port"] == mock.port
    times = [
        began,
        call.start_time_unix_nano,
        first.start_time_unix_nano,
        first.end_time_unix_nano,
        second.start_time_unix_nano,
        second.end_time_unix_nano,
        call.end_time_unix_nano,
        time.time_ns(),
    ]
    assert times == sorted(times)
