"""The event files, against the protocol buffers and the framing of TensorBoardX."""

import math
import struct

from ipujax.train.loop.logs import MetricsLog


def test_tensorboardx_reads_the_events_and_frames_them_alike(tmp_path):
    from tensorboardX.proto.event_pb2 import Event, SessionLog
    from tensorboardX.record_writer import RecordWriter

    long_name = "précision_" * 20
    with MetricsLog(tmp_path, start=299) as log:
        log.write(300, {"loss": 0.25, "skipped_updates": 3, "diverged": math.nan})
        log.write(70_000, {long_name: -1e300})
    (file,) = (tmp_path / "tensorboard").iterdir()

    events, rest = [], file.read_bytes()
    reframed = RecordWriter(str(tmp_path / "reframed"))
    while rest:
        (length,) = struct.unpack_from("<Q", rest)
        record, rest = rest[12 : 12 + length], rest[16 + length :]
        events.append(Event.FromString(record))
        reframed.write(record)
    reframed.close()

    assert file.read_bytes() == (tmp_path / "reframed").read_bytes()
    assert [event.step for event in events] == [0, 300, 300, 70_000]
    assert events[0].file_version == "brain.Event:2" and events[1].session_log.status == SessionLog.START
    values = [{value.tag: value.simple_value for value in event.summary.value} for event in events[2:]]
    assert values == [{"loss": 0.25, "skipped_updates": 3}, {long_name: -math.inf}]
    assert all(abs(event.wall_time - file.stat().st_mtime) < 600 for event in events)
