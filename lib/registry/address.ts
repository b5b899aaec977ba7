import { isIP } from 'node:net';
import type { Request } from 'express';
import { memoized } from './memoized.js';

export const UNKNOWN_ADDRESS = 'unknown';

/** Some proxies append the client's port: `1.2.3.4:5678`, or `[::1]:5678`. */
const WITH_PORT = /^(?:([\d.]+):\d+|\[(.+)\](?::\d+)?)$/;
const LOOPBACK = /^(?:::1$|(?:::ffff:)?127\.)/i;
const MAX_IP_LENGTH = 80;

type Groups = [number, number, number, number, number, number, number, number];
const ZEROS: Groups = [0, 0, 0, 0, 0, 0, 0, 0];

const clientOf = memoized((ip) => {
  const [, ipv4, ipv6] = WITH_PORT.exec(ip) ?? [];
  const bare = ipv4 ?? ipv6 ?? ip;
  // Express passes on whatever text a trusted proxy forwarded.
  const version = ip.length > MAX_IP_LENGTH ? 0 : isIP(bare);
  return version === 6 ? clientOfIpv6(bare.replace(/%.*/, '')) : version ? bare : UNKNOWN_ADDRESS;
});

/** These are the names that express-rate-limit gives. */
function clientOfIpv6(ip: string): string {
  const [a, b, c, d, e, f, g, h] = groupsOf(ip);
  // IPv4-mapped (RFC 4291 §2.5.5.2), -translated (RFC 2765), or -compatible, which `::1` is not.
  const marked = e === 0 ? f === 0xffff || (f === 0 && ip.includes('.')) : e === 0xffff && f === 0;
  if (marked && a + b + c + d === 0) return [g >> 8, g & 255, h >> 8, h & 255].join('.');
  const prefix = [a, b, c, d & 0xff00];
  while (prefix.at(-1) === 0) prefix.pop();
  return `${prefix.map((group) => group.toString(16)).join(':')}::/56`;
}

/** The eight groups of a valid address. A `::` stands for zeros, and the last two may be IPv4. */
function groupsOf(ip: string): Groups {
  const groups: number[] = [];
  let gap = 0;
  for (const part of ip.split(':')) {
    if (part === '') gap = groups.length;
    else if (!part.includes('.')) groups.push(Number.parseInt(part, 16));
    else {
      const value = part.split('.').reduce((sum, byte) => sum * 256 + Number(byte), 0);
      groups.push(value >>> 16, value & 0xffff);
    }
  }
  groups.splice(gap, 0, ...ZEROS.slice(groups.length));
  return groups as Groups;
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
