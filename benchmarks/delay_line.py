"""What lies between the TUN devices of a `Network`: it delays, drops or refuses their packets.

It runs as a program, with the delay in seconds and the devices' descriptors as JSON, until its
input closes. It needs neither netem nor a firewall, which many kernels are built without.
"""

import json
import os
import select
import socket
import struct
import sys
import time
from collections import deque

MTU = 65535  # a packet costs a wake-up here, whatever its size

_TCP = struct.Struct("!HHIIBBHHH")
_FIN, _SYN, _RST, _ACK = 0x01, 0x02, 0x04, 0x10


def carry(delay: float, devices: dict[str, dict[str, int]]) -> None:
    """`devices` has each address's descriptors, by what happens to the packets that enter them."""
    fates = {fd: fate for own in devices.values() for fate, fd in own.items()}
    ways_in = {socket.inet_aton(address): own["delay"] for address, own in devices.items()}
    under_way: deque[tuple[float, bytes]] = deque()
    while True:
        wait = max(0, under_way[0][0] - time.monotonic()) if under_way else None
        for fd in select.select([0, *fates], [], [], wait)[0]:  # epoll would round to 1 ms
            if fd == 0:
                return
            packet = os.read(fd, MTU)
            if fates[fd] == "drop" or packet[0] >> 4 != 4 or packet[16:20] not in ways_in:
                continue
            if passed := reset(packet) if fates[fd] == "refuse" else packet:
                under_way.append((time.monotonic() + delay, passed))
        while under_way and under_way[0][0] <= time.monotonic():
            _, packet = under_way.popleft()
            os.write(ways_in[packet[16:20]], packet)


def reset(packet: bytes) -> bytes | None:
    """What a closed port answers to an IPv4 packet, by RFC 9293, section 3.10.7.1."""
    if packet[9] != socket.IPPROTO_TCP:
        return None
    segment = packet[4 * (packet[0] & 15) :]
    source, target, number, acknowledged, offset, flags, *_ = _TCP.unpack_from(segment)
    if flags & _RST:
        return None
    end = number + len(segment) - 4 * (offset >> 4) + bool(flags & _SYN) + bool(flags & _FIN)
    answer = (acknowledged, 0, 0x50, _RST) if flags & _ACK else (0, end % 2**32, 0x50, _RST | _ACK)
    tcp, addresses = _TCP.pack(target, source, *answer, 0, 0, 0), packet[16:20] + packet[12:16]
    pseudo = addresses + struct.pack("!HH", socket.IPPROTO_TCP, len(tcp))
    ip = struct.pack("!BBHIBB", 0x45, 0, 20 + len(tcp), 0, 64, socket.IPPROTO_TCP)
    header = ip + _checksum(ip + addresses) + addresses
    return header + tcp[:16] + _checksum(pseudo + tcp) + tcp[18:]


def _checksum(data: bytes) -> bytes:
    return (-int.from_bytes(data) % 0xFFFF).to_bytes(2)


if __name__ == "__main__":
    carry(float(sys.argv[1]), json.loads(sys.argv[2]))
