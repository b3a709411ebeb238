import java.net.URI;
import java.net.http.HttpClient;
import java.net.http.HttpRequest;
import java.net.http.HttpRequest.BodyPublishers;
import java.net.http.HttpResponse.BodyHandlers;

/** Posts the body to the URL twice with the default client, which offers HTTP/2, and prints each answer. */
public class Select {
    public static void main(String[] args) throws Exception {
        var client = HttpClient.newHttpClient();
        var whole = BodyPublishers.ofString(args[1]);
        var chunked = BodyPublishers.fromPublisher(whole);
        for (var body : new HttpRequest.BodyPublisher[] {whole, chunked}) {
            var request = HttpRequest.newBuilder(URI.create(args[0])).POST(body).build();
            System.out.println(client.send(request, BodyHandlers.ofString()).body());
        }
    }
}
