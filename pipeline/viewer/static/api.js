// Requests to the server. requests.py lists them.

const root = `/${new URLSearchParams(location.search).get("token")}/results`;
const STOPPED = "The viewer's server does not answer. Start seamfree view again, and open its new address";

/** Fetch, and throw an error with the server's message unless all went well. */
export async function request(url, options) {
  const response = await fetch(url, options).catch((error) => {
    throw error.name === "AbortError" ? error : new Error(STOPPED);
  });
  if (response.ok) return response;
  throw new Error(response.status === 422 ? (await response.json()).error : await response.text());
}

export const catalog = async () => (await request(root)).json();

/** The requests about the result with this number. */
export function resultApi(number) {
  const url = (name, values = {}) => `${root}/${number}/${name}?with=${encodeURIComponent(JSON.stringify(values))}`;
  const json = async (...parts) => (await request(...parts)).json();
  return {
    url,
    get: (name, values) => json(url(name, values)),
    post: (name, values) => json(`${root}/${number}/${name}`, { method: "POST", body: JSON.stringify(values) }),
  };
}
