import twilio from "twilio";

export function twilioClient(
  accountSid: string,
  authToken: string,
  seawall = "http://127.0.0.1:7410",
): twilio.Twilio {
  // Twilio has a host for each product, and pages by absolute URL. One rewrite covers them all:
  // https://verify.twilio.com/v2/… becomes http://127.0.0.1:7410/verify.twilio.com/v2/…
  const httpClient = new twilio.RequestClient();
  httpClient.axios.interceptors.request.use((request) => {
    request.url &&= request.url.replace(/^https:\/\//, `${seawall}/`);
    return request;
  });
  return twilio(accountSid, authToken, { httpClient });
}
