const isPrincipal = ({ owner }) => owner.startsWith('principal:');
const total = (records) => records.reduce((sum, { weight }) => sum + weight, 0);

/** The rules of a share, stated over one list with no thought for speed. */
export class ReferenceShare {
  /** Least recently written first. */
  records = [];
  #turn = 0;
  #lastWrite = new Map();

  /** A remote store evicts after the write, and trims a session by expiry. */
  constructor({ limit, principalsFirst, weigh, remote }) {
    Object.assign(this, { limit, principalsFirst, weigh, remote });
  }

  expire(now) {
    this.#drop((record) => record.expiresAt <= now);
  }

  write(owner, key, change, now) {
    const current = this.#find(owner, key);
    if (!holds(change.when, current?.fields)) return { outcome: 'unmet', fields: current?.fields };

    const fields = apply(change, current?.fields);
    const record = {
      owner,
      key,
      fields,
      weight: this.weigh(fields),
      pinned: change.pinned,
      expiresAt: now + change.ttlMs,
      session: current ? current.session : change.session,
      created: (!this.remote && current?.created) || ++this.#turn,
    };
    const rest = this.records.filter((each) => each !== current);
    const yields = this.principalsFirst && !isPrincipal(record);
    const immovable = rest.filter((each) => each.pinned || (yields && isPrincipal(each)));
    if (total(immovable) + record.weight > this.limit) return { outcome: 'full' };

    this.records = rest;
    this.#trimSession(record, change.maxPerSession ?? Infinity);
    while (!this.remote && total(this.records) + record.weight > this.limit) this.#evict();
    this.records.push(record);
    if (!(this.remote && record.pinned)) this.#lastWrite.set(owner, ++this.#turn);
    while (total(this.records) > this.limit) this.#evict();
    return { outcome: 'written', fields };
  }

  delete(owner, key, _now, when) {
    const record = this.#find(owner, key);
    if (!record || !holds(when, record.fields)) return false;
    this.#drop((each) => each === record);
    return true;
  }

  dropSession(owner, session) {
    this.#drop((each) => each.owner === owner && each.session === session);
  }

  #trimSession({ owner, session }, max) {
    if (session === undefined) return;
    const members = this.records.filter((each) => each.owner === owner && each.session === session);
    const victims = members
      .filter(({ pinned }) => !pinned)
      .sort((a, b) => a.created - b.created)
      .slice(0, Math.max(members.length + 1 - max, 0));
    this.#drop((each) => victims.includes(each));
  }

  #evict() {
    const evictable = this.records.filter(({ pinned }) => !pinned);
    const weightOf = ({ owner }) => total(evictable.filter((each) => each.owner === owner));
    const turnOf = ({ owner }) => this.#lastWrite.get(owner);
    const ranked = evictable.toSorted((a, b) => weightOf(b) - weightOf(a) || turnOf(a) - turnOf(b));
    const principal = ranked.find(isPrincipal);
    const others = ranked.filter((each) => !isPrincipal(each));
    const othersLose =
      others.length > 0 &&
      (this.principalsFirst || !principal || total(others) >= weightOf(principal));
    this.#drop((each) => each === (othersLose ? others[0] : principal));
  }

  #find(owner, key) {
    return this.records.find((each) => each.owner === owner && each.key === key);
  }

  #drop(matches) {
    this.records = this.records.filter((each) => !matches(each));
  }
}

function holds(when, fields) {
  if (when === undefined) return true;
  if (typeof when === 'string') return (when === 'present') === (fields !== undefined);
  return fields?.[when.field] === when.is;
}

function apply({ replace, remove = [], set, add = {} }, current) {
  const kept = Object.entries((!replace && current) || {}).filter(([n]) => !remove.includes(n));
  const fields = { ...Object.fromEntries(kept), ...set };
  for (const name in add) fields[name] = (fields[name] ?? 0) + add[name];
  return fields;
}
