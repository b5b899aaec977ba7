import { isIP } from 'node:net';
import type { Request } from 'express';
import { memoized } from './memoized.js';

export const UNKNOWN_ADDRESS = 'unknown';

/** Some proxies append the client's port: `1.2.3.4:5678`, or `[::1]:5678`. */
const WITH_PORT = /^(?:([\d.]+):\d+|\[(.+)\](?::\d+)?)$/;
const LOOPBACK = /^(?:::1$|(?:::ffff:)?127\.)/i;
/** The first 96 bits of an IPv4-mapped (RFC 4291 §2.5.5.2) or IPv4-translated (RFC 2765) address. */
const HOLDS_IPV4 = new Set(['0,0,0,0,0,65535', '0,0,0,0,65535,0']);
const MAX_IP_LENGTH = 80;

const clientOf = memoized((ip) => {
  const [, ipv4, ipv6] = WITH_PORT.exec(ip) ?? [];
  const bare = ipv4 ?? ipv6 ?? ip;
  // Express passes on whatever text a trusted proxy forwarded.
  const version = ip.length > MAX_IP_LENGTH ? 0 : isIP(bare);
  return version === 6 ? clientOfIpv6(bare.split('%', 1)[0]!) : version ? bare : UNKNOWN_ADDRESS;
});

/** These are the names that express-rate-limit gives. */
function clientOfIpv6(ip: string): string {
  const [head = [], tail = []] = ip.split('::').map(groupsIn);
  const groups = head.concat(Array(8 - head.length - tail.length).fill(0), tail);
  const start = groups.slice(0, 6).join();
  // `::1.2.3.4` and `::1` lie in one range, and only their notation tells them apart.
  if (HOLDS_IPV4.has(start) || (start === '0,0,0,0,0,0' && ip.includes('.'))) {
    return [groups[6]! >> 8, groups[6]! & 255, groups[7]! >> 8, groups[7]! & 255].join('.');
  }
  const prefix = [groups[0]!, groups[1]!, groups[2]!, groups[3]! & 0xff00];
  while (prefix.at(-1) === 0) prefix.pop();
  return `${prefix.map((group) => group.toString(16)).join(':')}::/56`;
}

/** The 16-bit groups on one side of a `::`, of which the last two may be written as IPv4. */
function groupsIn(text: string): number[] {
  const parts = text === '' ? [] : text.split(':');
  const ipv4 = text.includes('.') ? parts.pop()!.split('.').map(Number) : undefined;
  const groups = parts.map((part) => Number.parseInt(part, 16));
  return ipv4 ? [...groups, ipv4[0]! * 256 + ipv4[1]!, ipv4[2]! * 256 + ipv4[3]!] : groups;
}

/** One name for each client: its IPv4 address, or its IPv6 /56 prefix. */
export function addressOf(req: Request): string {
  return clientOf(req.ip ?? req.socket?.remoteAddress ?? '');
}

/** Whether the request came from this machine, and not through a proxy on it. */
export function isLocal(req: Request): boolean {
  return LOOPBACK.test(req.ip ?? '') && !isUntrustedProxy(addressOf(req), req);
}

/** Whether `address` is that of a proxy which named its client, but `trust proxy` ignored it. */
export function isUntrustedProxy(address: string, req: Request): boolean {
  const { headers } = req;
  const forwarded = headers['x-forwarded-for'] ?? headers.forwarded ?? headers['x-real-ip'];
  return forwarded !== undefined && address === clientOf(req.socket.remoteAddress ?? '');
}
