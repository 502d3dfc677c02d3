// Calls to the server, and knowing whether it is still there.

const TOKEN = "roving-token";
// The server answers within two seconds, if only with the id of a call to ask about again.
const MOST_MILLISECONDS = 10_000;

/** Fires `lost`, `found` and `refused`. */
export const connection = new EventTarget();

export class Refusal extends Error {
  constructor(status, { error, fields = {} }) {
    super(error);
    Object.assign(this, { status, fields });
  }
}

export class Lost extends Error {
  message = "The dashboard's server does not answer.";
}

export const keepToken = (token) => localStorage.setItem(TOKEN, token.replace(/[^ -~]/g, "?"));

/** `onWait` hears of a call that is slow, with words for the user. With a `body` it is a POST. */
export async function call(path, { query = {}, body, signal, onWait } = {}) {
  const began = Date.now();
  const given = Object.entries(query)
    .filter(([, value]) => value != null && value !== "")
    .flatMap(([name, value]) => [value].flat().map((each) => [name, each]));
  let [status, content] = await send(`api/${path}?${new URLSearchParams(given)}`, body, signal);
  while (status === 202) {
    const seconds = Math.round((Date.now() - began) / 1000);
    onWait?.(`Waiting for ${content.waiting_for || "the target"} to answer (${seconds} s).`);
    [status, content] = await send(`api/calls/${content.call}`, undefined, signal);
  }
  if (status === 401) connection.dispatchEvent(new Event("refused"));
  if (status !== 200) throw new Refusal(status, content);
  return content;
}

async function send(url, body, signal) {
  let reply, content;
  try {
    reply = await fetch(url, {
      method: body ? "POST" : "GET",
      body: body && JSON.stringify(body),
      headers: { authorization: `Bearer ${localStorage.getItem(TOKEN)}`, "content-type": "application/json" },
      signal: AbortSignal.any([AbortSignal.timeout(MOST_MILLISECONDS), ...(signal ? [signal] : [])]),
    });
    content = await reply.json();
  } catch {
    signal?.throwIfAborted();
    connection.dispatchEvent(new Event("lost"));
    throw new Lost();
  }
  signal?.throwIfAborted();
  connection.dispatchEvent(new Event("found"));
  return [reply.status, content];
}
