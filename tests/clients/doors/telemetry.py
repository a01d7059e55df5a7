"""An application that reports through OpenTelemetry's SDK, wherever its environment says."""

from opentelemetry.exporter.otlp.proto.http._log_exporter import OTLPLogExporter
from opentelemetry.exporter.otlp.proto.http.metric_exporter import OTLPMetricExporter
from opentelemetry.exporter.otlp.proto.http.trace_exporter import OTLPSpanExporter
from opentelemetry.sdk._logs import LoggerProvider
from opentelemetry.sdk._logs.export import BatchLogRecordProcessor
from opentelemetry.sdk.metrics import MeterProvider
from opentelemetry.sdk.metrics.export import PeriodicExportingMetricReader
from opentelemetry.sdk.trace import TracerProvider
from opentelemetry.sdk.trace.export import BatchSpanProcessor

COUNT = 400
# The log records together are too large for one batch.
PADDING = "é" * 4000


def main():
    logs, traces = LoggerProvider(), TracerProvider()
    logs.add_log_record_processor(BatchLogRecordProcessor(OTLPLogExporter()))
    traces.add_span_processor(BatchSpanProcessor(OTLPSpanExporter()))
    metrics = MeterProvider([PeriodicExportingMetricReader(OTLPMetricExporter())])
    pressure = metrics.get_meter("pump").create_histogram("pressure")
    for number in range(COUNT):
        with traces.get_tracer("pump").start_as_current_span(f"stroke {number}"):
            logs.get_logger("pump").emit(body=f"{number} {PADDING}")
            pressure.record(number, {"valve": number})
    for provider in (logs, traces, metrics):
        provider.shutdown()


if __name__ == "__main__":
    main()
