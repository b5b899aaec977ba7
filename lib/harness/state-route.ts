import type { Request, Response } from 'express';
import { sendJson, sendProblem } from '../http/respond.js';
import { Refusal } from '../refusal.js';
import { idOf } from '../registry/identity.js';
import { authenticate } from './authenticate.js';
import type { HarnessSettings } from './options.js';
import { refuse } from './refusal.js';
import { statesOf } from './session-state.js';

/** Answers `GET /state`. Never rejects. */
export async function sendState(
  settings: HarnessSettings,
  req: Request,
  res: Response,
  query: URLSearchParams,
): Promise<void> {
  try {
    const caller = await authenticate(settings, req);
    const session = caller.session ?? idOf(query.get('session_id'));
    // Callers with no principal may share one owner, and must not list each other's sessions.
    if (session === undefined && caller.principal === undefined) {
      const detail = 'With no authenticated user, name the session: ?session_id=…';
      return sendProblem(res, new Refusal('session_id_required', detail));
    }
    const sessions = await statesOf(settings, { ...caller, session });
    sendJson(res, 200, JSON.stringify({ sessions }));
  } catch (error) {
    refuse(settings.core, error, req, res);
  }
}
